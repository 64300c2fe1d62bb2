import nbformat

from labkit.course import refresh

STREAMS = """
import sys
for text, stream in [("a", sys.stdout), ("b", sys.stdout), ("c", sys.stderr), (world_size, sys.stdout)]:
    print(text, file=stream, flush=True)
"""


def test_outputs_are_refreshed_with_nothing_of_the_run_in_them(tmp_path, write_notebook):
    injected = nbformat.v4.new_code_cell("world_size = 9", metadata={"tags": ["injected-parameters"]})
    widget = "import ipywidgets\nipywidgets.IntSlider()"
    path = write_notebook(tmp_path / "lab.ipynb", injected, STREAMS, widget, parameters="world_size = 2")

    assert refresh.main([str(path)]) == 0
    first = path.read_bytes()
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert [cell.execution_count for cell in notebook.cells] == [1, 2, 3]
    assert [cell.metadata for cell in notebook.cells] == [{"tags": ["parameters"]}, {}, {}]
    assert [output.text for output in notebook.cells[1].outputs] == ["a\nb\n", "c\n", "2\n"]
    assert notebook.cells[2].outputs == []
    assert set(notebook.metadata) == {"kernelspec", "language_info"}

    assert refresh.main([str(path)]) == 0
    assert path.read_bytes() == first


def test_a_notebook_that_fails_or_is_edited_meanwhile_is_left_alone(tmp_path, write_notebook):
    failing = write_notebook(tmp_path / "failing.ipynb", "1 / 0")
    edited = write_notebook(tmp_path / "edited.ipynb", "open('edited.ipynb', 'a').write(' ')")
    before = failing.read_text(), edited.read_text() + " "
    assert refresh.main([str(tmp_path)]) == 1
    assert (failing.read_text(), edited.read_text()) == before
