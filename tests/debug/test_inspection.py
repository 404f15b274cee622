import pytest

import jitcore as jc
from jitcore import coop


def test_labels_belong_to_values(t):
    x, one = t.Float(1, 2) * 2, t.Float(1)
    assert x.label is None
    jc.set_label(x=x, one=one)
    jc.eval(x)
    assert (x.label, t.Float(x).label, (x + 1).label) == ("x", "x", None)
    assert one.label == "one" and t.Float(1).label is None and list(x * one) == [2, 4]
    x.label = None
    assert x.label is None


def test_labels_reach_into_trees(t):
    v, m, image = t.Array2f(0), t.Matrix2f(1), t.TensorXf([[1, 2]])
    vector = coop.CoopVec(t.Float(1), 2)
    jc.set_label({"v": v, "rest": [image, vector]}, "s")
    m.label = "m"
    assert (v.label, v.y.label, m.label, m[1][0].label) == ("s_v", "s_v_1", "m", "m_1_0")
    assert (image.label, vector.label) == ("s_rest_0", "s_rest_1")
    with pytest.raises(TypeError, match="string"):
        jc.set_label(v, 3)


def test_labels_reach_no_kernel(t, launches):
    for label in None, "secret":
        y = t.Float(1, 2) * 3
        y.label = label
        jc.eval(y)
    plain, labelled = launches()
    assert plain["hash"] == labelled["hash"] and "secret" not in labelled["ir"]


def test_whos_lists_live_values_and_evaluates_nothing(t, capsys):
    x = jc.opaque(t.Float64, 1, 1000)
    y = jc.sin(x)
    jc.set_label(x=x, y=y)
    jc.whos()
    rows = {line.split()[-1]: line.split()[2:-1] for line in capsys.readouterr().out.splitlines()}
    assert rows["x"] == ["Float64", "1000", "evaluated", "8,000"]
    assert rows["y"] == ["Float64", "1000", "sin"] and y.state is jc.VarState.Unevaluated
    del y
    assert " sin" not in jc.whos(as_string=True)


def test_graphviz_has_the_edges_and_escapes_labels(t):
    y = jc.sin(t.Float(1, 2))
    y.label = 'a"]; <b>\\\n'
    source = jc.graphviz(as_string=True)
    (line,) = [line for line in source.splitlines() if "sin" in line]
    assert r'[label="a&quot;]; &lt;b&gt;\\ \nsin\nFloat32, width 2"]' in line
    assert f"-> {line.split()[0]};" in source


def test_graphviz_gives_an_object_for_notebooks():
    pytest.importorskip("graphviz")
    graph = jc.graphviz()
    assert graph.source.startswith("digraph") and hasattr(graph, "_repr_mimebundle_")


def test_the_tape_is_listed_and_drawn_under_the_ids_of_its_arrays(t):
    x = t.Float(1, 2)
    assert x.index == t.Float(x).index > 0 == x.index_ad == t.Array2f(x).index
    jc.enable_grad(x)
    y = jc.sin(x)
    jc.set_label(y=y)
    rows = {row[0]: row[1:] for row in map(str.split, jc.whos_ad(True).splitlines())}
    assert rows[str(y.index_ad)] == ["Float32", "2", "sin", str(x.index_ad), "y"]
    assert f"{x.index_ad} -> {y.index_ad};" in jc.graphviz_ad(True)
    assert f"{x.index} -> {y.index};" in jc.graphviz(True)
    assert x.memview().tolist() == [1, 2]


def test_events_time_the_launches_between_them(native, launches):
    start, stop, x = native.Event(), native.Event(), native.Float(1, 2) * 2
    start.record()
    with pytest.raises(RuntimeError, match="recorded"):
        start.elapsed_time(stop)
    jc.schedule(x)
    jc.flush_thread()
    stop.record()
    assert stop.query() and start.elapsed_time(stop) >= 0 and len(launches()) == 1


def test_flags_tell_where_code_runs(native):
    def where(x):
        return x + jc.flag(jc.JitFlag.SymbolicScope) + 2 * jc.flag(jc.JitFlag.FreezingScope)

    x = native.Float(0, 0)
    results = where(x), jc.if_stmt((x,), x == 0, where, where), jc.freeze(where)(x)
    assert [result[0] for result in results] == [0, 1, 2]
