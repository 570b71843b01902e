from tests.testing.builtin.files import check_options

__all__ = ["check_options"]
