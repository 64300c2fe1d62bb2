import nbformat
import pytest


@pytest.fixture(scope="session")
def write_notebook():
    """Write a notebook of code cells, given as text, or of ready-made cells. Returns its path."""

    def write(path, *cells, parameters=None):
        made = [nbformat.v4.new_code_cell(cell) if isinstance(cell, str) else cell for cell in cells]
        if parameters is not None:
            made.insert(0, nbformat.v4.new_code_cell(parameters, metadata={"tags": ["parameters"]}))
        path.parent.mkdir(parents=True, exist_ok=True)
        nbformat.write(nbformat.v4.new_notebook(cells=made), path)
        return path

    return write
