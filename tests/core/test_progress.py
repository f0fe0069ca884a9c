"""Progress bars in a notebook's kernel."""

import nbformat
from nbclient import NotebookClient

CELL = """
from mti_jax.core import progress

progress._NOTEBOOK_REFRESH_SECONDS = 0
with progress.progress_bar("Counting <b>", 4, show=True) as advance:
    advance(1)
    advance(2)
"""


class RecordingClient(NotebookClient):
    def process_message(self, message, cell, cell_index):
        if message["msg_type"].endswith("display_data"):
            self.displays.append(message["content"]["data"])
        return super().process_message(message, cell, cell_index)


def test_a_bar_advances_and_leaves_no_text_in_the_saved_cell(build_cpu_environment, tmp_path):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)])
    client = RecordingClient(notebook)
    client.displays = []
    client.execute(cwd=tmp_path, env=build_cpu_environment(1))
    for display, percentage in zip(client.displays[:-1], (" 0%", "25%", "75%"), strict=True):
        assert percentage in display["text/plain"]
        assert "Counting &lt;b&gt;" in display["text/html"]
    assert [output["data"] for output in notebook.cells[0].outputs] == [{"text/plain": ""}]
    assert "widgets" not in notebook.metadata
