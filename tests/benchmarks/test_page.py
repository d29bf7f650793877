"""The performance page is generated, so no figure on it can be typed."""

from benchmarks.harness import results
from benchmarks.harness.case import find_cases
from benchmarks.page import document, gpu


def test_the_page_and_its_plot_are_what_the_stored_results_give():
    places, cases = results.places(quick=False), find_cases()
    stored = results.load(places.results)
    assert set(stored) == set(cases)
    for path, text in document.render(cases, stored, places.page, gpu.load(places.gpu_results)).items():
        assert path.read_text() == text, "run: python -m benchmarks --page"
