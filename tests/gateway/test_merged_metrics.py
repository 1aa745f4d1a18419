from prometheus_client import CollectorRegistry, Counter, generate_latest

from replique.gateway.merged_metrics import merge_pages


def page_of(requests):
    registry = CollectorRegistry()
    Counter("requests", "Requests.", registry=registry).inc(requests)
    return generate_latest(registry).decode()


def test_totals_and_start_times_do_not_depend_on_the_gateway_that_a_scraper_reaches():
    pages = [page_of(1), page_of(2)]
    assert merge_pages(pages) == merge_pages(pages[::-1])
    assert "requests_total 3.0" in merge_pages(pages)
    assert "requests_created" in merge_pages(pages)
