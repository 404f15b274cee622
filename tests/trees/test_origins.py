import importlib
import sys

from jitcore.trees.origins import is_library


def test_a_package_is_a_library_wherever_it_was_installed(tmp_path, monkeypatch):
    """Or `freeze` and `checkpoint` would search all of a PyTorch that lies on PYTHONPATH."""
    files = {"theirs": "theirs/__init__.py", "their_file": "their_file.py", "file": "file.py"}
    for folder in "theirs", "theirs-1.0.dist-info":
        (tmp_path / folder).mkdir()
    (tmp_path / "theirs-1.0.dist-info/RECORD").write_text("theirs/__init__.py,,\ntheir_file.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    for name, file in files.items():
        (tmp_path / file).touch()
        importlib.invalidate_caches()
        importlib.import_module(name)
    found = [is_library(name) for name in files]
    for name in files:
        del sys.modules[name]
    assert found == [True, True, False]
