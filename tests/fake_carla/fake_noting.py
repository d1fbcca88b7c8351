"""Notes every call of a fake class and every attribute read, for a test to hold to the real ones."""

import functools

USED = {"calls": set(), "attributes": set()}


class Noted:
    """Has the name of a real class. Public fields are kept in `_`, so that reading one can be noted.

    What only the fake knows is in attributes that begin with `_`.
    """

    def __init_subclass__(cls):
        for name, function in list(vars(cls).items()):
            if callable(function) and (name in ("__init__", "__iter__") or not name.startswith("_")):
                setattr(cls, name, _noting(cls.__name__, name, function))

    def __getattr__(self, name):
        if name not in self.__dict__["_"]:
            raise AttributeError(name)
        USED["attributes"].add((type(self).__name__, name))
        return self._[name]


def made(kind, **fields):
    instance = object.__new__(kind)
    instance._ = {name: value for name, value in fields.items() if not name.startswith("_")}
    vars(instance).update({name: value for name, value in fields.items() if name.startswith("_")})
    return instance


def _noting(owner, name, function):
    @functools.wraps(function)
    def call(self, *arguments, **keywords):
        USED["calls"].add((owner, name, len(arguments), tuple(keywords)))
        return function(self, *arguments, **keywords)

    return call
