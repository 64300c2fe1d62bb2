"""`explore` as a learner meets it: in JupyterLab, with a mouse."""

import shutil
from pathlib import Path

import nbformat

FLOW_LAB = Path(__file__).parents[2] / "notebooks" / "03_invertible_flow.ipynb"

CONTROLS = """
import labkit

def work(broken):
    import torch
    model = torch.nn.Linear(4, 2)
    if broken:
        raise ValueError("<img src=x> costs $1 or $2")
    return labkit.shard_map(model)

def view(world_size, broken, view):
    return labkit.launch(work, broken, world_size=world_size)[0].plot(view=view)

labkit.explore(view, world_size=[2, 3], broken=[False, True], view=["pieces", "memory"])
"""


def up_to_the_slider():
    """The lab without outputs, less the cells after `explore`, which `labkit run` covers."""
    notebook = nbformat.read(FLOW_LAB, as_version=4)
    last = next(n for n, cell in enumerate(notebook.cells) if "labkit.explore(" in cell.source)
    del notebook.cells[last + 1 :]
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs, cell.execution_count = [], None
    return notebook


def run_all(lab):
    """Run the notebook, and give the output of its last cell."""
    lab.command("notebook:run-all-cells")
    cells = lab.page.evaluate("jupyterapp.shell.currentWidget.model.toJSON().cells")
    assert not [each["evalue"] for cell in cells for each in cell.get("outputs", ()) if "evalue" in each]
    output = lab.page.locator(".jp-CodeCell:has(.labkit-view) .jp-OutputArea")
    output.wait_for()
    return output


def drag(output, share):
    """Pull the slider's handle to that share of its track."""
    output.locator(".noUi-handle").hover()
    track, mouse = output.locator(".noUi-base").bounding_box(), output.page.mouse
    mouse.down()
    mouse.move(track["x"] + share * track["width"], track["y"] + track["height"] / 2, steps=4)
    mouse.up()


def says(output, text):
    output.locator(".labkit-view").get_by_text(text).wait_for()


def picture(output):
    return output.locator("img:visible").get_attribute("src")


def test_dragging_the_flow_labs_threshold_moves_the_units_and_flips_the_run(lab):
    lab.open("flow.ipynb", up_to_the_slider())
    output = run_all(lab)
    says(output, "The step works")
    working = picture(output)
    lab.shoot(output, "works")

    drag(output, 0.6)
    says(output, "mat2 must be a matrix")
    assert output.locator(".widget-readout").inner_text() == "800"
    assert picture(output) != working
    lab.shoot(output, "fails")

    drag(output, 0)
    says(output, "The step works")
    assert picture(output) == working


def test_a_failure_shows_in_place_and_a_saved_notebook_keeps_its_picture(lab):
    cells = [nbformat.v4.new_code_cell(CONTROLS)]
    lab.open("controls.ipynb", nbformat.v4.new_notebook(cells=cells, metadata=up_to_the_slider().metadata))
    output = run_all(lab)
    first = picture(output)
    output.get_by_role("button", name="3").click()
    output.locator(f'img:visible:not([src="{first}"])').wait_for()
    lab.shoot(output, "controls")

    output.get_by_role("checkbox").check()
    says(output, "The run failed")
    assert "<img src=x> costs $1 or $2" in output.inner_text() and not output.locator("img:visible").count()
    lab.shoot(output, "failure")

    lab.command("docmanager:save")
    shutil.copy(lab.folder / "controls.ipynb", lab.folder / "saved.ipynb")  # so it gets a new kernel
    lab.open("saved.ipynb")
    output = lab.page.locator(".jp-NotebookPanel:visible .jp-OutputArea")
    output.get_by_text("Shown for world_size=2, broken=False").wait_for()
    lab.shoot(output, "reopened")
    assert picture(output) == first
