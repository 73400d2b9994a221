from threadpoolctl import threadpool_info, threadpool_limits

from reid_fast.onboard.blas import one_blas_thread


def blas_threads():
    return {library["num_threads"] for library in threadpool_info() if "scipy" in library["prefix"]}


def test_the_host_s_setting_returns_when_the_last_of_two_overlapping_trackers_is_done():
    with threadpool_limits(2, "blas"):
        first, second = one_blas_thread(), one_blas_thread()
        first.__enter__(), second.__enter__()
        first.__exit__(None, None, None)
        assert blas_threads() == {1}
        second.__exit__(None, None, None)
        assert blas_threads() == {2}
