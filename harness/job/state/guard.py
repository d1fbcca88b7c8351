"""What takes the place of a value that a loaded policy lacks."""

from typing import Any, NoReturn

from harness.errors import Refused


class Guard:
    """Stands for a value that the loaded policy does not hold, and refuses every use."""

    def __init__(self, reason: str, original: Any) -> None:
        self.reason = reason
        self.original = original

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Refused(f"The saved policy cannot act: {self.reason} Keep it in a buffer of a torch module.")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(
        cls, _function: Any, _types: Any, arguments: Any = (), _keywords: Any = None
    ) -> Any:
        for argument in arguments:
            if isinstance(argument, cls):
                argument._refuse()
        cls("It lacks a value.", None)._refuse()

    __call__ = __getitem__ = __setitem__ = __iter__ = __len__ = __contains__ = __array__ = _refuse
