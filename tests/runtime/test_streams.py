import threading
from itertools import count

import pytest

from groupfit.runtime.streams import map_in_threads

TIMEOUT_SECONDS = 30


def test_results_keep_input_order_when_a_later_call_finishes_first():
    second_finished = threading.Event()

    def wait_for_second(item):
        if item == 0:
            assert second_finished.wait(TIMEOUT_SECONDS)
        if item == 1:
            second_finished.set()
        return item

    assert list(map_in_threads(wait_for_second, range(9), 2)) == list(range(9))


@pytest.mark.parametrize("thread_count", [2, 5])
def test_input_is_read_at_most_thread_count_items_ahead(thread_count):
    read_items = []
    items = (read_items.append(item) or item for item in range(50))
    lookaheads = [read_items[-1] - item for item in map_in_threads(int, items, thread_count)]
    assert max(lookaheads) == thread_count


def test_closing_stops_reading_an_infinite_input_and_joins_the_threads():
    items, threads = count(), []
    results = map_in_threads(lambda _: threads.append(threading.current_thread()), items, 2)
    next(results)
    results.close()
    assert next(items) == 3
    assert not any(thread.is_alive() for thread in threads)


def test_exception_is_raised_after_the_earlier_results():
    results = map_in_threads(lambda item: 6 // item, [3, 2, 0, 1], 2)
    assert [next(results), next(results)] == [2, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)
