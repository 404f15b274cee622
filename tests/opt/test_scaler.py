"""Loss scaling."""

import numpy as np
import pytest

import jitcore as jc
from jitcore import coop
from jitcore.opt import SGD, Adam, GradScaler


def step(scaler, opt, slope):
    jc.backward(scaler.scale(opt["x"] * slope))
    scaler.step(opt)


@pytest.mark.parametrize("frozen", [False, True])
def test_the_factor_grows_after_good_steps_and_backs_off_on_a_skipped_one(t, frozen):
    scaler, opt = GradScaler(4, growth_interval=2), SGD(1, {"x": t.Float(0, 0)})
    function, seen = jc.freeze(step, enabled=frozen), []  # Frozen, it could read nothing back.
    for slope in 1, 1, 1, 1, np.inf, 1, np.nan, 1, 1, 1:
        function(scaler, opt, t.Float(1, slope))
        seen.append((scaler.scale_factor.item(), opt["x"][0]))
    factors, values = zip(*seen)
    assert factors == (4, 4, 8, 16, 8, 8, 4, 4, 4, 8)
    assert values == (-1, -2, -3, -4, -4, -5, -5, -6, -7, -8)
    assert function.n_recordings <= 2


def test_one_bad_gradient_stops_all_parameters_and_spoils_no_moment(t):
    scaler, opt = GradScaler(), Adam(0.5, {"x": t.Float(1), "y": t.TensorXf([[1, 2]])})
    for slope in np.nan, 3:
        jc.backward(scaler.scale(opt["x"] + opt["y"].array * t.Float(1, slope)))
        scaler.step(opt)
    np.testing.assert_allclose([*opt["x"], *opt["y"].array], [0.5, 0.5, 1.5], rtol=1e-5)


def test_scaling_rescues_a_gradient_that_float16_would_lose(t):
    scaler, opt = GradScaler(), SGD(2.0**30, {"x": t.Float16(1)})
    jc.backward(scaler.scale(t.Float(opt["x"] * 2.0**-10 * 2.0**-10) * 2.0**-10))
    scaler.step(opt)
    assert opt["x"].item() == 0


def test_two_optimizers_unscale_by_the_factor_that_was_applied(t):
    scaler, a, b = GradScaler(4, growth_interval=0), *(SGD(1, {"x": t.Float(0)}) for _ in "ab")
    jc.backward(scaler.scale(a["x"] + b["x"]))
    scaler.step(a)
    scaler.step(b)
    assert a["x"].item() == b["x"].item() == -1


def test_a_factor_that_starts_too_large_backs_off(t):
    scaler, opt = GradScaler(2.0**126), SGD(1, {"x": t.Float(0)})
    for _ in range(2):
        step(scaler, opt, t.Float(8))
    assert opt["x"].item() == -8


@pytest.mark.parametrize(("start", "slope"), [(2.0**63, 0), (2.0**-63, np.nan)])
def test_the_factor_stays_finite_and_positive(t, start, slope):
    scaler = GradScaler(start, growth_factor=2.0**40, backoff_factor=2.0**-40, growth_interval=0)
    opt = SGD(1, {"x": t.Float(0)})
    for _ in range(4):
        step(scaler, opt, t.Float(slope))
    assert 0 < scaler.scale_factor.item() < np.inf


def test_scale_and_unscale_take_trees(t):
    scaler = GradScaler(8)
    scaled = scaler.scale({"half": t.Float16(60000), "tensor": t.TensorXf([[1, 2]])})
    assert scaled["half"].item() == 480000 and scaled["tensor"].numpy().tolist() == [[8, 16]]
    assert scaler.unscale(scaled)["tensor"].numpy().tolist() == [[1, 2]]


def test_debug_prints_changes(t, capsys):
    scaler, opt = GradScaler(4, debug=True), SGD(1, {"x": t.Float(0)})
    for slope in 1, np.inf:
        step(scaler, opt, t.Float(slope))
    assert capsys.readouterr().out == "GradScaler: the scale factor goes from 4 to 2\n"


def test_a_cooperative_vector_is_scaled_like_any_loss(t):
    scaler, opt = GradScaler(), SGD(1, {"x": t.Float(1, 2)})
    loss = coop.cast(coop.CoopVec(opt["x"]), t.Float16) * 0.25
    assert scaler.unscale(scaler.scale(loss)).numpy().tolist() == [[0.25, 0.5]]
    jc.backward(scaler.scale(coop.CoopVec(opt["x"], opt["x"] * 2)))
    scaler.step(opt)
    assert list(opt["x"]) == [-2, -1]


@pytest.mark.parametrize("frozen", ["", "backward", "step", "backward step"])
def test_a_loss_that_was_not_scaled_counts_as_it_is(frozen):
    scaler, opt = GradScaler(), SGD(1, {"x": jc.llvm.Float(0)})

    @jc.freeze(enabled="backward" in frozen)
    def backward(scales):
        scaled = scaler.scale(opt["x"] * 2)
        jc.backward(scaled if scales else opt["x"] * 2)

    advance = jc.freeze(lambda: scaler.step(opt), enabled="step" in frozen)
    for i, scales in enumerate([False, True, True, True, False, False, True, False], 1):
        backward(scales)
        advance()
        assert opt["x"].item() == -2 * i


def test_gradients_of_the_other_kind_are_refused():
    scaler, a, b = GradScaler(), *(SGD(1, {"x": jc.llvm.Float(0)}) for _ in "ab")
    jc.backward(scaler.scale(a["x"]))
    jc.backward(b["x"] * 1)
    for message, mistake in [
        ("comes from a scaled loss", a.step),
        ("has not reached", lambda: scaler.step(b)),
        ("another GradScaler", lambda: GradScaler().step(a)),
    ]:
        with pytest.raises(RuntimeError, match=message):
            mistake()
    a["x"].grad = scaler.unscale(a["x"].grad)
    a.step(), b.step()
    assert a["x"].item() == b["x"].item() == -1
