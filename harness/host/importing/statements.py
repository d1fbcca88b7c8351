"""Follows a script's statements without running them. A value that they may change unseen becomes `Code`."""

import ast
from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from harness.errors import Refused
from harness.host.importing.changes import Built, Changes, contents, forget, reachable
from harness.host.importing.expressions import Expressions, last_name, part_of
from harness.host.importing.values import Code, unsure

MOST_STEPS = 500_000
# Functions that leave their arguments as they are. The results of the second kind may hold parts of them.
READERS = (
    "print pprint pformat pretty_print str repr format len bool isinstance hasattr sum any all range "
    "deepcopy dump dumps safe_dump debug info warning error join int float"
)
COPIERS = "dict list tuple set sorted reversed enumerate zip min max copy"
REACH_ALL_NAMES = ("exec", "eval", "globals", "locals")

Definition = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass
class Function:
    code: Code  # the value that stands for it
    node: Definition
    scope: ChainMap[str, Any]
    defaults: dict[str, Any]
    was_followed: bool = False
    is_running: bool = False


class Statements(Expressions):
    def __init__(self, module: str) -> None:
        super().__init__()
        self.configs: list[Built] = []
        self.changes = Changes()
        self._module = module
        self._functions: dict[int, Function] = {}  # by the id of the value that stands for each
        self._steps = 0

    def follow_module(self, statements: list[ast.stmt]) -> None:
        """Follows a file, and then each function that it does not call, since another file may."""
        self._follow_all(statements)
        followed = 0
        while followed < len(self._functions):  # A function may define others.
            waiting = list(self._functions.values())[followed:]
            followed += len(waiting)
            for function in waiting:
                if not function.was_followed:
                    self._maybe_call(function)

    def value(self, node: ast.expr) -> Any:
        self._spend(1)
        value = super().value(node)
        self.changes.note(contents(value))
        return value

    def entries(self, value: Any) -> Any:
        return contents(value)

    def unfollowed(self, node: ast.expr) -> Code:
        """Follows the parts of an expression as a block, for what they may change."""
        inner = list(ast.walk(node))
        self._spend(len(inner))
        used = tuple(self.names.get(each.id) for each in inner if isinstance(each, ast.Name))
        own = {name: Code(name, holds=used) for name in _bound(node)}
        with self.changes.block(), self._scope(self.names.new_child(own)):
            parts = tuple(self.value(each) for each in _expressions(node))
        for each in inner:
            if isinstance(each, ast.NamedExpr):
                self.names[each.target.id] = unsure(each.lineno, *used)
        if isinstance(node, ast.Compare | ast.UnaryOp | ast.FormattedValue):
            return self.code(node)
        return Code(ast.unparse(node), holds=parts)

    def defines(self, value: Any) -> bool:
        """Says whether a value is one of the script's own functions."""
        return id(value) in self._functions

    def call_other(self, node: ast.Call, called: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        """Follows a function of the script's. Any other may change all that it is given."""
        function = self._functions.get(id(called))
        if function and not function.is_running and _is_plain(function.node):
            given = _parameters(function, node, arguments, keywords)
            if given is not None:
                return self._call(function, given)
        name = "" if function else last_name(node.func)
        if name in READERS.split():
            return self.code(node)
        if name in COPIERS.split():
            return part_of(node, *map(contents, arguments), keywords)
        if name in REACH_ALL_NAMES and isinstance(node.func, ast.Name):
            self.escape(tuple(self.names.values()), node.lineno)
            self._unbind(list(self.names), node.lineno)
        given_values = (called, *arguments, *keywords.values())
        self.escape(given_values, node.lineno)
        return Code(ast.unparse(node), holds=given_values)

    def escape(self, value: Any, line: int) -> None:
        """Makes all that a value holds unknown, since code that is not followed may change or call it."""
        reached = reachable(value)
        self._spend(len(reached))
        for each in reached:
            forget(each, line)
        for each in reached:
            if id(each) in self._functions:
                self._maybe_call(self._functions[id(each)])

    def bring_in(self, statement: ast.Import | ast.ImportFrom) -> None:
        raise NotImplementedError

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.names[target.id] = value
        elif isinstance(target, ast.Attribute | ast.Subscript):
            owner = self.changeable(target.value)
            key = self._key_of(target)
            if isinstance(owner, dict) and key is not None:
                self.changes.update(owner, {key: value}, target.lineno)
            else:
                self.assign_unseen(target, owner, value)
        else:
            for each in _expressions(target):
                self.assign(each, part_of(each, value))

    def assign_unseen(self, target: ast.Attribute | ast.Subscript, owner: Any, value: Any) -> None:
        self.escape((owner, value), target.lineno)

    def changeable(self, node: ast.expr) -> Any:
        """Returns the value of an expression that is about to be changed."""
        if not isinstance(node, ast.Attribute | ast.Subscript):
            return contents(self.value(node))
        owner = self.changeable(node.value)
        key = self._key_of(node)
        if isinstance(owner, dict) and key is not None:
            return contents(self.changes.section(owner, key))
        return part_of(node, owner)

    def _key_of(self, node: ast.Attribute | ast.Subscript) -> Any:
        """Returns None for a key that is unknown."""
        key = node.attr if isinstance(node, ast.Attribute) else self.value(node.slice)
        return key if isinstance(key, str | int) else None

    def _follow_all(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self._spend(1)
            self._follow(statement)

    def _follow(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign():
                value = self.value(statement.value)
                for target in statement.targets:
                    self.assign(target, value)
            case ast.AnnAssign(value=ast.expr() as node):
                self.assign(statement.target, self.value(node))
            case ast.AugAssign():
                self._augment(statement)
            case ast.Delete():
                for target in statement.targets:
                    self._delete(target)
            case ast.Return(value=ast.expr() as node):
                self.names["return"] = unsure(node.lineno, self.names.maps[0].get("return"), self.value(node))
            case ast.Import() | ast.ImportFrom():
                self.bring_in(statement)
            case ast.ClassDef():
                with self._scope(self.names.new_child()):
                    self._follow_all(statement.body)
                    inner = tuple(self.names.maps[0].values())
                self.names[statement.name] = Code(statement.name, f"{self._module}:{statement.name}", inner)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self._define(statement)
            case ast.If() if ast.unparse(statement.test) == "__name__ == '__main__'":
                self._follow_all(statement.body)
            case ast.With() | ast.AsyncWith():
                for item in statement.items:
                    value = self.value(item.context_expr)
                    if item.optional_vars:
                        self.assign(item.optional_vars, part_of(item.optional_vars, value))
                self._follow_all(statement.body)
            case ast.Try() | ast.TryStar():
                self._follow_all(statement.body + statement.orelse)
                for handler in statement.handlers:
                    self._follow_branch(handler.body, handler.lineno)
                self._follow_all(statement.finalbody)
            case ast.If():
                self.value(statement.test)
                self._follow_branch(statement.body, statement.lineno)
                self._follow_branch(statement.orelse, statement.lineno)
            case ast.While() | ast.For() | ast.AsyncFor():
                self._follow_loop(statement)
            case ast.Match():
                subject = self.value(statement.subject)
                for case in statement.cases:
                    self.names.update(dict.fromkeys(_bound(case.pattern), unsure(statement.lineno, subject)))
                    self._follow_branch(case.body, statement.lineno)
            case _:
                for node in _expressions(statement):
                    self.value(node)

    def _augment(self, statement: ast.AugAssign) -> None:
        """Follows `+=` and its like, which change a list or a dict in place."""
        line = statement.lineno
        old = self.value(statement.target)
        if isinstance(old, list) and isinstance(statement.op, ast.Add):
            self.changes.call(old, "extend", [self.value(statement.value)], unsure(line), line)
        elif isinstance(old, dict):
            self.changes.update(old, self.spread(statement.value), line)
        else:
            new = self.value(ast.BinOp(statement.target, statement.op, statement.value))
            self.escape(old, line)
            self.assign(statement.target, new)

    def _delete(self, target: ast.expr) -> None:
        if isinstance(target, ast.Attribute | ast.Subscript):
            owner = self.changeable(target.value)
            key = self._key_of(target)
            if not isinstance(owner, dict) or key is None:
                self.escape(owner, target.lineno)
            elif key in owner:
                self.changes.remove(owner, key, target.lineno)
        elif isinstance(target, ast.Name):
            self.names[target.id] = Code(target.id)
        else:
            for each in _expressions(target):
                self._delete(each)

    def _follow_loop(self, loop: ast.While | ast.For | ast.AsyncFor) -> None:
        over = self.value(loop.test if isinstance(loop, ast.While) else loop.iter)
        for name in _bound(loop):  # A round may see what an earlier one has left.
            if name in self.names:
                self.names[name] = unsure(loop.lineno, self.names[name])
        if not isinstance(loop, ast.While):
            self.assign(loop.target, part_of(loop.target, over))
        self._follow_branch(loop.body, loop.lineno)
        self._follow_branch(loop.orelse, loop.lineno)

    def _follow_branch(self, body: list[ast.stmt], line: int) -> None:
        own = self.names.maps[0]
        before = dict(own)
        self._spend(len(before) // 100)
        with self.changes.block():
            self._follow_all(body)
        for name, value in list(own.items()):
            if name not in before and isinstance(value, Built):
                self.changes.adopt(value.settings)
            elif name not in before or value is not before[name]:
                own[name] = unsure(line, before.get(name), value)

    def _define(self, node: Definition) -> None:
        named = [each.arg for each in (*node.args.posonlyargs, *node.args.args)]
        pairs = [
            *zip(reversed(named), reversed(node.args.defaults), strict=False),
            *zip([each.arg for each in node.args.kwonlyargs], node.args.kw_defaults, strict=True),
        ]
        defaults = {name: self.value(each) for name, each in pairs if each}
        code = Code(node.name, f"{self._module}:{node.name}")
        self._functions[id(code)] = Function(code, node, self.names, defaults)
        self.names[node.name] = code

    def _call(self, function: Function, given: dict[str, Any]) -> Any:
        """Returns a function's result. One that may return early is a block."""
        *body, last = function.node.body
        result = last.value if isinstance(last, ast.Return) else None
        others = body if result else function.node.body
        with self._running(function, given):
            if any(isinstance(each, ast.Return) for statement in others for each in ast.walk(statement)):
                self._follow_branch(function.node.body, function.node.lineno)
                return self.names.maps[0].get("return")
            self._follow_all(others)
            return self.value(result) if result else None

    def _maybe_call(self, function: Function) -> None:
        """Follows a function that may be called at some time, with any arguments."""
        if function.is_running:
            return
        known = list(self.configs) if function.was_followed else self.configs
        names = _bound(function.node.args)
        given = {name: Code(name, holds=(function.defaults.get(name),)) for name in names}
        with self._running(function, given), self.changes.block():
            self._follow_all(function.node.body)
        self.configs = known

    @contextmanager
    def _running(self, function: Function, given: dict[str, Any]) -> Iterator[None]:
        function.was_followed = True
        function.is_running = True
        inner = list(ast.walk(function.node))
        self._spend(len(inner))
        with self._scope(function.scope.new_child(given)):
            yield
            own = self.names.maps[0]
            for each in inner:
                if isinstance(each, ast.Global | ast.Nonlocal):
                    self._unbind([name for name in each.names if name in own], each.lineno)
        function.is_running = False

    def _unbind(self, names: list[str], line: int) -> None:
        """Makes names unknown in every scope that has them."""
        for name in names:
            value = unsure(line, *(scope.get(name) for scope in self.names.maps))
            for scope in self.names.maps:
                if name in scope or scope is self.names.maps[-1]:
                    scope[name] = value

    @contextmanager
    def _scope(self, names: ChainMap[str, Any]) -> Iterator[None]:
        outer = self.names
        self.names = names
        yield
        self.names = outer

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MOST_STEPS:
            raise Refused(f"It takes over {MOST_STEPS:,} steps to follow. Import a run's params.json.")


def _is_plain(node: Definition) -> bool:
    """Says whether a call runs the function's body at once, with the arguments as they are given."""
    if isinstance(node, ast.AsyncFunctionDef) or node.decorator_list or node.args.vararg or node.args.kwarg:
        return False
    return not any(isinstance(each, ast.Yield | ast.YieldFrom) for each in ast.walk(node))


def _parameters(
    function: Function, call: ast.Call, arguments: list[Any], keywords: dict[str, Any]
) -> dict[str, Any] | None:
    """Returns each parameter's value, or None if that is unknown."""
    signature = function.node.args
    named = [each.arg for each in (*signature.posonlyargs, *signature.args)]
    given = function.defaults | dict(zip(named, arguments, strict=False)) | keywords
    is_spread = any(isinstance(each, ast.Starred) for each in call.args)
    fits = given.keys() == {*named, *(each.arg for each in signature.kwonlyargs)}
    return given if fits and not is_spread else None


def _expressions(node: ast.AST) -> Iterator[ast.expr]:
    """Yields the outermost expressions within a node."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.expr):
            yield child
        else:
            yield from _expressions(child)


def _bound(node: ast.AST) -> list[str]:
    """Returns the names that are given a value within a node."""
    names = []
    for each in ast.walk(node):
        match each:
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
                names.append(name)
            case ast.MatchAs(name=str() as name) | ast.MatchStar(name=str() as name):
                names.append(name)
    return names
