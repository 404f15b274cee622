"""Generated programs notice planted faults, and the command that runs them reports failures."""

import itertools
import subprocess
import sys

import pytest

from jitcore.autodiff.derivatives import DERIVATIVES, same
from jitcore.backends.cuda import arithmetic as ptx
from jitcore.backends.llvm import arithmetic
from jitcore.ir.ops import Op
from jitcore.lowering.cpu import sinks
from jitcore.ops import fragments
from jitcore.runtime import scheduler
from tests.programs import check, generator
from tests.programs.generator import generate, shrink, size
from tools import fuzz

pytestmark = pytest.mark.filterwarnings("ignore:this line has compiled")


def overwrite_shared_memory(patch):
    patch.setattr(scheduler, "_isolate", lambda origin: True)


def forget_a_sign_in_a_derivative(patch):
    patch.setitem(DERIVATIVES, Op.SUB, (same, same))


def add_instead_of_subtracting_in_llvm(patch):
    patch.setitem(arithmetic.RULES["f"], Op.SUB, arithmetic.RULES["f"][Op.ADD])


def reduce_lanes_past_the_end(patch):
    add = sinks.Reduction.add
    patch.setattr(sinks.Reduction, "add", lambda *args: add(*args[:-1], args[-1].like(1)))


def add_instead_of_subtracting_in_ptx(patch):
    patch.setitem(ptx.RULES, Op.SUB, ptx._plain("add.rn.{t}", "sub.{t}"))


def fails(program, t):
    try:
        check(program, t)
    except AssertionError as error:
        assert "read-back" in str(error) or "derivative" in str(error)
        return True
    return False


@pytest.mark.parametrize(
    ("t", "plant", "mix"),
    [
        ("reference", overwrite_shared_memory, "memory"),
        ("reference", forget_a_sign_in_a_derivative, "derivatives"),
        ("llvm", add_instead_of_subtracting_in_llvm, "arithmetic"),
        ("llvm", reduce_lanes_past_the_end, "memory"),
        ("cuda", add_instead_of_subtracting_in_ptx, "arithmetic"),
    ],
    indirect=["t"],
)
def test_a_planted_fault_is_noticed(t, plant, mix, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setenv("JITCORE_CACHE_DIR", str(tmp_path))  # Faulty kernels must not outlive this.
        plant(patch)
        fragments.forget()
        programs = (generate(seed, mix) for seed in range(100))
        culprit = next((program for program in programs if fails(program, t)), None)
    assert culprit is not None
    fragments.forget()  # Nor must faulty derivatives.
    check(culprit, t)


@pytest.mark.parametrize("t", ["reference"], indirect=True)
def test_a_failure_shrinks_to_a_few_statements(t, monkeypatch):
    overwrite_shared_memory(monkeypatch)
    # How far a program shrinks depends on the program, and that on the kinds to choose from.
    kinds = generator.MIXES["everything"].replace("formula", "")
    monkeypatch.setitem(generator.MIXES, "everything", kinds)
    programs = (generate(seed, "everything", 40) for seed in range(100))
    large = next(each for each in programs if size(each.statements) > 20 and fails(each, t))
    small = shrink(large, lambda program: fails(program, t))
    assert size(small.statements) <= 3 and fails(small, t)
    for others in itertools.combinations(small.statements, len(small.statements) - 1):
        assert not fails(small._replace(statements=list(others)), t)


def test_a_crash_is_reported_as_data_and_the_other_programs_still_run(tmp_path, capsys):
    calls = itertools.count()

    class Doomed(fuzz.Worker):
        def run(self, program):
            if next(calls) == 1:
                self.process.kill()
            return super().run(program)

    campaign = fuzz.Campaign(range(3), 600, 2)
    campaign.work(Doomed("reference", str(tmp_path)))
    assert str(campaign) == "3 programs run, 1 mismatches"
    entry = capsys.readouterr().out.strip().splitlines()[-1]
    ((name, program),) = eval(f"{{{entry}}}", vars(generator)).items()
    assert name.startswith("program 1, crash") and program == generate(1, limit=2)


def test_the_command_counts_its_programs():
    options = ["--backend", "reference", "--programs", "7", "--jobs", "2", "--seed", "0"]
    done = subprocess.run([sys.executable, fuzz.__file__, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines()[-1].startswith("7 programs run, 0 mismatches")
