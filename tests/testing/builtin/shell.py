from tests.testing.builtin.bash import check_options

__all__ = ["check_options"]
