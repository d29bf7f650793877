"""The performance page is generated, so no figure on it can be typed."""

from benchmarks import MINUTES, page, results
from benchmarks.gpu import page as gpu_page


def test_the_page_and_its_plot_are_what_the_stored_results_give():
    places = results.places(quick=False)
    stored = results.load(places.results)
    assert set(stored) == set(MINUTES)
    for path, text in page.render(stored, places.page, gpu_page.load(places.gpu_results)).items():
        assert path.read_text() == text, "run: python -m benchmarks --page"
