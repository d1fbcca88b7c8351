"""Follows a script's statements without running them. A value that they may change unseen becomes `Code`."""

import ast
from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from harness.errors import Refused
from harness.host.importing.changes import Built, Changes, Unset, contents, reachable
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
# Keys of a scope that no name can have.
RESULT = "return"
IS_CLASS = "class"

Definition = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass
class Function:
    code: Code  # the value that stands for it
    node: Definition
    scope: ChainMap[str, Any]
    defaults: dict[str, Any]
    was_followed: bool = False
    is_running: bool = False
    may_be_running: bool = False


class Statements(Expressions):
    def __init__(self, module: str) -> None:
        super().__init__()
        self.configs: list[Built] = []
        self.changes = Changes(self._call_escaped, self._spend)
        self._module = module
        self._functions: dict[int, Function] = {}  # by the id of the value that stands for each
        self._steps = 0
        self._shared: set[str] = set()  # the names that may be bound anew at any time
        self._exposed: set[str] = set()  # the names whose values may be changed at any time
        self._all_names: set[str] = set()
        self._bindings: list[tuple[Any, str, Any]] = []  # each scope, name and value so far
        self._reads: list[tuple[str, Any]] = []  # each name and value so far

    def follow_module(self, statements: list[ast.stmt]) -> None:
        """Follows a file, and then each function that it does not call, since another file may."""
        module = ast.Module(statements, [])
        self._all_names = set(_bound(module))
        for each in ast.walk(module):
            if isinstance(each, ast.Global | ast.Nonlocal):
                self._shared.update(each.names)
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
        value = self._lambda(node) if isinstance(node, ast.Lambda) else super().value(node)
        self.changes.note(contents(value))
        if isinstance(node, ast.Name):
            self._reads.append((node.id, self.names.get(node.id)))
        return value

    def entries(self, value: Any) -> Any:
        return contents(value)

    def unknown_entries(self, node: ast.expr, whole: Any) -> dict[str, Any]:
        self.escape(part_of(node, whole), node.lineno)
        return super().unknown_entries(node, whole)

    def missing(self, node: ast.expr, owner: dict[str, Any], key: Any) -> Code:
        return Code(ast.unparse(node), holds=(Unset(owner, key),))

    def unfollowed(self, node: ast.expr) -> Code:
        """Follows the parts of an expression as a block, for what they may change."""
        inner = list(ast.walk(node))
        self._spend(len(inner))
        used = tuple(self.names.get(each.id) for each in inner if isinstance(each, ast.Name))
        own = {name: Code(name, holds=used) for name in _bound(node)}
        is_lazy = isinstance(node, ast.GeneratorExp)
        block = self._at_any_time(self.names, node.lineno) if is_lazy else self.changes.block()
        with block, self._scope(self.names.new_child(own)):
            parts = tuple(self.value(each) for each in _expressions(node))
        for each in inner:
            if isinstance(each, ast.NamedExpr):
                self.bind(each.target.id, unsure(each.lineno, *used), each.lineno)
        if isinstance(node, ast.Yield | ast.YieldFrom):
            self.escape(parts, node.lineno)
        if isinstance(node, ast.Compare | ast.UnaryOp | ast.FormattedValue):
            return self.code(node)
        return Code(ast.unparse(node), holds=parts)

    def defines(self, value: Any) -> bool:
        """Says whether a value is, or may hold, one of the script's own functions."""
        reached = reachable(value)
        self._spend(len(reached))
        return any(id(each) in self._functions for each in reached)

    def call_other(self, node: ast.Call, called: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        """Follows a function of the script's. Any other may change all that it is given."""
        function = self._functions.get(id(called))
        if function and not function.is_running and _is_plain(function.node):
            given = _parameters(function, node, arguments, keywords)
            if given is not None:
                return self._call(function, given)
        name = "" if self.defines(called) else last_name(node.func)
        if keywords and self.defines(keywords.get("key")):
            name = ""
        if name in READERS.split():
            return self.code(node)
        if name in COPIERS.split():
            return part_of(node, *map(contents, arguments), keywords)
        if name in REACH_ALL_NAMES and isinstance(node.func, ast.Name):
            self.escape(tuple(self.names.values()), node.lineno)
            self.unbind_all(node.lineno)
            if name == "globals":
                self._shared.update(self._all_names)
        given_values = (called, *arguments, *keywords.values())
        self.escape(given_values, node.lineno)
        return Code(ast.unparse(node), holds=given_values)

    def escape(self, value: Any, line: int) -> None:
        self.changes.escape(value, line)

    def bind(self, name: str, value: Any, line: int) -> None:
        is_shared = name in self._shared
        self.names[name] = unsure(line, value) if is_shared else value
        self._bindings.append((self.names.maps[0], name, value))
        if is_shared or (name in self._exposed and len(self.names.maps) == 1):
            self.escape(value, line)

    def unbind_all(self, line: int) -> None:
        """Makes each name unknown, in every scope that has it."""
        for scope in self.names.maps:
            self._spend(len(scope))
            for name, value in scope.items():
                scope[name] = unsure(line, value)
                self._bindings.append((scope, name, value))

    def bring_in(self, statement: ast.Import | ast.ImportFrom) -> None:
        raise NotImplementedError

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.bind(target.id, value, target.lineno)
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
            return contents(self.changes.section(owner, key, node.lineno))
        return part_of(node, owner)

    def _key_of(self, node: ast.Attribute | ast.Subscript) -> Any:
        """Returns None for a key that is unknown."""
        key = node.attr if isinstance(node, ast.Attribute) else self.value(node.slice)
        return key if isinstance(key, str | int) else None

    def _follow_all(self, statements: list[ast.stmt]) -> None:
        """Follows statements. Those after one that may jump, such as by `return`, are a block."""
        for place, statement in enumerate(statements, 1):
            self._spend(1)
            self._follow(statement)
            if place < len(statements) and _may_jump(statement):
                self._follow_branch(statements[place:], statement.lineno)
                break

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
                self.names[RESULT] = unsure(node.lineno, self.names.maps[0].get(RESULT), self.value(node))
            case ast.Import() | ast.ImportFrom():
                self.bring_in(statement)
            case ast.ClassDef():
                self._define_class(statement)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                code = Code(statement.name, f"{self._module}:{statement.name}")
                self._decorate(statement, self._function(statement, code))
            case ast.If() if ast.unparse(statement.test) == "__name__ == '__main__'":
                self._follow_all(statement.body)
            case ast.With() | ast.AsyncWith():
                for item in statement.items:
                    value = self.value(item.context_expr)
                    if item.optional_vars:
                        self.assign(item.optional_vars, part_of(item.optional_vars, value))
                if any("suppress" in ast.unparse(item.context_expr) for item in statement.items):
                    self._follow_branch(statement.body, statement.lineno, may_fail=True)
                else:
                    self._follow_all(statement.body)
            case ast.Try(handlers=[]):
                self._follow_all(statement.body)
                self._follow_all(statement.finalbody)
            case ast.Try() | ast.TryStar():
                self._follow_branch(statement.body + statement.orelse, statement.lineno, may_fail=True)
                for handler in statement.handlers:
                    if handler.name:
                        self.bind(handler.name, unsure(handler.lineno), handler.lineno)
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
                    line = case.pattern.lineno
                    for name in _bound(case.pattern):
                        self.bind(name, unsure(line, subject, self.names.get(name)), line)
                    guard = [ast.Expr(case.guard)] if case.guard else []
                    self._follow_branch([*guard, *case.body], line)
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
            if isinstance(old, Code | list):
                self.escape((old, new), line)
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
            self.bind(target.id, Code(target.id), target.lineno)
        else:
            for each in _expressions(target):
                self._delete(each)

    def _follow_loop(self, loop: ast.While | ast.For | ast.AsyncFor) -> None:
        """Follows rounds until they hand on nothing new, since each sees what an earlier one has left."""
        if isinstance(loop, ast.While):
            first: ast.stmt = ast.Expr(loop.test)
        else:
            name = f"the items at line {loop.lineno}"
            self.names[name] = part_of(loop.target, contents(self.value(loop.iter)))
            first = ast.Assign([loop.target], ast.Name(name, ast.Load()))
        outer = {id(each): each for each in reachable(tuple(self.names.values()))}
        self._spend(len(outer))
        configs = list(self.configs)
        handed_on = None
        while True:
            self.configs = list(configs)
            self._follow_branch([first, *loop.body], loop.lineno, may_fail=True)
            former = handed_on
            handed_on = {name: self._reach(self.names.get(name), outer) for name in _bound(loop)}
            if handed_on == former:
                break
        self._follow_branch(loop.orelse, loop.lineno)

    def _reach(self, value: Any, outer: dict[int, Any]) -> set[Any]:
        """Returns which of the outer values, and which unset keys, a change to a value may reach."""
        reached = reachable(value)
        self._spend(len(reached))
        keys = {each.key for each in reached if isinstance(each, Unset)}
        return keys | outer.keys() & {id(each) for each in reached if isinstance(each, list | dict | Code)}

    def _follow_branch(self, body: list[ast.stmt], line: int, *, may_fail: bool = False) -> None:
        """Follows a block. Each name that it binds may then have any value that it has had."""
        own = self.names.maps[0]
        before = dict(own)
        start = len(self._bindings)
        with self.changes.block() as block:
            self._follow_all(body)
        self._spend((len(before) + len(self._bindings) - start) // 100)
        bound: dict[str, list[Any]] = {}
        for scope, name, value in self._bindings[start:]:
            if scope is own:
                bound.setdefault(name, []).append(value)
        for name, values in bound.items():
            value = own[name]
            is_new_config = isinstance(value, Built) and name not in before and not may_fail
            if not (is_new_config and self.changes.adopt(value.settings, block)):
                own[name] = unsure(line, before.get(name), *values)

    def _define_class(self, node: ast.ClassDef) -> None:
        bases = [self.value(each) for each in node.bases]
        with self._scope(self.names.new_child({IS_CLASS: None})):
            self._follow_all(node.body)
            inner = (*self.names.maps[0].values(), *bases)
        self._decorate(node, Code(node.name, f"{self._module}:{node.name}", inner))

    def _decorate(self, node: Definition | ast.ClassDef, code: Code) -> None:
        """Binds the name of a function or a class. A decorator of the script's own may call it at once."""
        decorators = tuple(self.value(each) for each in node.decorator_list)
        self.bind(node.name, code, node.lineno)
        if self.defines(decorators):
            self.escape((decorators, code), node.lineno)

    def _lambda(self, node: ast.Lambda) -> Code:
        result = ast.copy_location(ast.Return(node.body), node)
        definition = ast.FunctionDef(name="lambda", args=node.args, body=[result], decorator_list=[])
        return self._function(ast.copy_location(definition, node), self.code(node))

    def _function(self, node: Definition, code: Code) -> Code:
        named = [each.arg for each in (*node.args.posonlyargs, *node.args.args)]
        pairs = [
            *zip(reversed(named), reversed(node.args.defaults), strict=False),
            *zip([each.arg for each in node.args.kwonlyargs], node.args.kw_defaults, strict=True),
        ]
        defaults = {name: self.value(each) for name, each in pairs if each}
        scope = ChainMap(*(each for each in self.names.maps if IS_CLASS not in each))
        self._functions[id(code)] = Function(code, node, scope, defaults)
        return code

    def _call(self, function: Function, given: dict[str, Any]) -> Any:
        """Returns a function's result, which is unknown if it may return early."""
        *body, last = function.node.body
        with self._running(function, given):
            if isinstance(last, ast.Return) and last.value and not any(map(_may_jump, body)):
                self._follow_all(body)
                return self.value(last.value)
            self._follow_all(function.node.body)
            return self.names.maps[0].get(RESULT)

    def _call_escaped(self, reached: list[Any]) -> None:
        """Follows the script's functions among values that have escaped. Their results escape too."""
        for each in reached:
            function = self._functions.get(id(each))
            if function and not function.may_be_running:
                function.may_be_running = True
                with self._at_any_time(function.scope, function.node.lineno):
                    self.escape(self._maybe_call(function), function.node.lineno)
                function.may_be_running = False

    def _maybe_call(self, function: Function) -> Any:
        """Follows a function that may be called with any arguments, and returns its result."""
        known = list(self.configs) if function.was_followed else None
        names = _bound(function.node.args)
        given = {name: Code(name, holds=(function.defaults.get(name),)) for name in names}
        with self.changes.block():
            result = self._call(function, given)
        if known is not None:
            self.configs = known
        return result

    @contextmanager
    def _at_any_time(self, scope: ChainMap[str, Any], line: int) -> Iterator[None]:
        """Is a block that may also run later. If it changes an outer value, all that it reads escapes."""
        first_read = len(self._reads)
        first_change = len(self.changes.changed)
        with self.changes.block() as block:
            yield
        if any(home < block for home in self.changes.changed[first_change:]):
            outer = {name: value for name, value in self._reads[first_read:] if scope.get(name) is value}
            new = {name: value for name, value in outer.items() if name not in self._exposed}
            self._exposed.update(name for name in outer if name in self._all_names)
            self.escape(tuple(new.values()), line)

    @contextmanager
    def _running(self, function: Function, given: dict[str, Any]) -> Iterator[None]:
        was_running = function.is_running
        function.was_followed = True
        function.is_running = True
        self._spend(len(list(ast.walk(function.node))))
        with self._scope(function.scope.new_child()):
            for name, value in given.items():
                self.bind(name, value, function.node.lineno)
            yield
        function.is_running = was_running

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


def _may_jump(node: ast.AST, kinds: tuple[type, ...] = (ast.Return, ast.Break, ast.Continue)) -> bool:
    """Says whether a statement may leave out those that follow it."""
    if isinstance(node, ast.expr | ast.FunctionDef | ast.AsyncFunctionDef):
        return False
    if isinstance(node, ast.While | ast.For | ast.AsyncFor):
        returns = any(_may_jump(each, (ast.Return,)) for each in node.body)
        return returns or any(_may_jump(each, kinds) for each in node.orelse)
    return isinstance(node, kinds) or any(_may_jump(each, kinds) for each in ast.iter_child_nodes(node))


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
            case ast.MatchMapping(rest=str() as name):
                names.append(name)
    return names
