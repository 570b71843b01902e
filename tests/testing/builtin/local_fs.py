from tests.testing.builtin.file_tools import check_options

__all__ = ["check_options"]
