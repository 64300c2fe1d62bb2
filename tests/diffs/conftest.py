import io

import pytest
from matplotlib.text import Text


@pytest.fixture
def legible():
    """Asserts that no text of a figure is cut off or overlaps another, and gives all of it."""

    def check(figure):
        figure.savefig(io.BytesIO(), format="png")
        texts = [*figure.texts]
        for axes in figure.axes:
            texts += [axes.title, *axes.texts]
            for axis in (axes.xaxis, axes.yaxis) if axes.axison else ():
                low, high = sorted(axis.get_view_interval())
                texts += [
                    t for t in axis.get_ticklabels() if low <= t.get_position()[axis is axes.yaxis] <= high
                ]
        boxes = [(text.get_text(), Text.get_window_extent(text)) for text in texts if text.get_text()]
        for nth, (words, box) in enumerate(boxes):
            assert figure.bbox.contains(box.x0, box.y0) and figure.bbox.contains(box.x1, box.y1), words
            assert not [(words, other) for other, there in boxes[:nth] if box.padded(-0.5).overlaps(there)]
        return "\n".join(words for words, _ in boxes)

    return check
