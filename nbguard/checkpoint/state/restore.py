"""Put a copy's changes back. An object that this kernel has is changed in place, so its aliases stay true."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from nbguard.checkpoint.state import (
    atoms,
    building,
    contents,
    converters,
    functions,
    kinds,
    secrets,
    tensors,
    views,
)
from nbguard.checkpoint.state.atoms import Missing
from nbguard.checkpoint.state.contents import Contents
from nbguard.checkpoint.state.nodes import (
    IMMUTABLE,
    NUMERIC,
    SAME,
    Graph,
    Kind,
    Node,
    Ref,
    Token,
    Value,
    type_key,
)
from nbguard.checkpoint.state.scopes import Scopes
from nbguard.checkpoint.state.strings import Strings
from nbguard.checkpoint.state.walk import CLASS, Walk

_ABSENT: Any = object()
_HANDLES = (Kind.OPAQUE, Kind.FUNCTION, Kind.MODULE, Kind.SCRIPT)  # they cannot be built


class Uses(NamedTuple):
    """The variables that the loop may read before it assigns them, and those that it assigns."""

    reads: Collection[str] = ()
    assigns: Collection[str] = ()


NO_USES = Uses()


def contents_of(value: Any, kind: Kind) -> Contents:
    if kind is Kind.SCOPE:
        return Contents(value.read(), [], [])
    if kind is Kind.PARTIAL:
        return Contents({"func": value.func, "keywords": value.keywords}, [], list(value.args))
    if kind is Kind.METHOD:
        return Contents({"__self__": value.__self__}, [], [])
    found = contents.read(value, kind)
    if kind is Kind.TENSOR and not tensors.is_lazy(value) and value.is_leaf and value.grad is not None:
        found.attributes["grad"] = value.grad
    return found


class Restorer:
    """For one saved run, and this kernel as it was when the loop began."""

    def __init__(
        self,
        start: Graph,
        today: Walk,
        pairs: dict[int, int],
        uses: Uses = NO_USES,
        keeps_new_settings: bool = True,
    ) -> None:
        """`pairs` gives today's number for each node of `start`."""
        self.start = start
        self.today = today
        self.pairs = pairs
        self.uses = uses
        self.keeps_new_settings = keeps_new_settings  # entries that only this kernel began with
        self.classes = building.Classes(today)
        self.strings = Strings(today)
        self.partners: dict[int, Any] = {old: today.objects[new] for old, new in pairs.items()}
        self.built: dict[int, Any] = {}  # tensors and arrays that are ours to overwrite
        self.missing: dict[str, None] = {}  # what the latest restore could not make

    def restore(self, changes: Graph, scopes: Scopes, may_delete: bool = True) -> None:
        """Scopes of the copy that are not running now are left out."""
        job = _Job(self, changes.nodes, may_delete)
        for name, number in changes.roots.items():
            if name in scopes:
                self.partners[number] = scopes[name]
                job.object_for(number)
        for number in changes.nodes.keys() & self.pairs.keys() - set(changes.roots.values()):
            with contextlib.suppress(Missing):
                job.object_for(number)
        job.finish()
        self.missing = job.missing

    def can_restore(self, changes: Graph) -> bool:
        """Whether this kernel has each string that the changes name by its hash."""
        try:
            for node in changes.nodes.values():
                for values in (node.attributes.values(), node.keys, node.items):
                    for value in values:
                        if type(value) is Token and value.kind != SAME.kind:
                            self.decode(value)
        except Missing:
            return False
        return True

    def adopt(self, mark: Graph, scopes: Scopes) -> None:
        """The code has run again up to where the mark was made. Pair what it has made by its path."""
        self._pair_by_path(mark, scopes, _can_stand_for)

    def adopt_handles(self, changes: Graph, scopes: Scopes) -> None:
        """What cannot be built, such as a weak reference or a closure, is taken from the same path."""
        self._pair_by_path(changes, scopes, _is_the_same_handle)

    def _pair_by_path(self, graph: Graph, scopes: Scopes, is_partner: Callable[[Any, Node], bool]) -> None:
        pending = [(number, scopes[name]) for name, number in graph.roots.items() if name in scopes]
        pending += [(number, self.partners[number]) for number in graph.nodes.keys() & self.pairs.keys()]
        seen = {number for number, _ in pending}
        taken: set[int] = set()
        while pending:
            number, live = pending.pop()
            for child, value in self._children(graph.nodes[number], live):
                if child in self.start.nodes or child in seen or id(value) in taken:
                    continue
                if type_key(type(value)) != graph.nodes[child].type:
                    continue
                is_new = id(value) not in self.today.numbers
                if is_partner(value, graph.nodes[child]) and (is_new or graph.nodes[child].kind in _HANDLES):
                    self.partners[child] = value
                seen.add(child)
                taken.add(id(value))
                pending.append((child, value))

    def _children(self, node: Node, live: Any) -> Iterable[tuple[Ref, Any]]:
        if not (node.attributes or node.items) or node.kind in (Kind.CONVERTED, Kind.FUNCTION, Kind.SCRIPT):
            return []
        if node.kind is not Kind.SCOPE and kinds.kind_of(type(live)) is not node.kind:
            return []
        found = contents_of(live, node.kind)
        children = [(value, found.attributes.get(name)) for name, value in node.attributes.items()]
        children += zip(node.items, found.items, strict=False)
        return [(value, item) for value, item in children if type(value) is Ref and item is not None]

    def decode(self, value: Value) -> Any:
        if type(value) is not Token:
            return value
        if secrets.is_hash(value):
            return self.strings.find(value)
        if value in self.today.named:
            return self.today.named[value]
        return atoms.decode(Token(value.kind, tuple(map(self.decode, value.parts))), self.classes.find)


def _can_stand_for(value: Any, node: Node) -> bool:
    if kinds.kind_of(type(value)) in NUMERIC:  # any other may be a view of the data
        return tensors.is_weight(value)
    return node.kind is not Kind.FUNCTION or _is_the_same_handle(value, node)


def _is_the_same_handle(value: Any, node: Node) -> bool:
    if "code" in node.facts:
        return bool(functions.facts_of(value.__code__).digest == node.facts["code"])
    return node.kind in _HANDLES or type(value) is converters.DeviceGenerator


class _Job:
    """One pass over the nodes of a copy."""

    def __init__(self, restorer: Restorer, nodes: dict[int, Node], may_delete: bool) -> None:
        self._restorer = restorer
        self._nodes = nodes
        self._may_delete = may_delete
        self._objects: dict[int, Any] = {}
        self._unfilled: list[int] = []
        self._devices = self._devices_of_optimizer_state()
        self.missing: dict[str, None] = {}

    def _devices_of_optimizer_state(self) -> dict[int, Any]:
        """Where a weight is on another device today, its gradient and its optimizer's state follow it."""
        start, partners = self._restorer.start.nodes, self._restorer.partners
        moved = {
            number: partners[number].device
            for number in self._restorer.pairs
            if start[number].kind is Kind.TENSOR
            and start[number].facts.get("device") not in (None, str(partners[number].device))
        }
        devices = {}
        for number, node in self._nodes.items() if moved else ():
            followers = [(number, node.attributes.get("grad"))]
            for key, item in zip(node.keys, node.items, strict=False):
                if type(key) is Ref and type(item) is Ref and item in self._nodes:
                    followers += [(key, each) for each in self._nodes[item].refs()]
            for weight, follower in followers:
                if weight in moved and follower in self._nodes:
                    facts = self._nodes[follower].facts
                    if facts.get("shape") or facts.get("device") != "cpu":  # Adam's step stays on the CPU
                        devices[follower] = moved[weight]
        return devices

    def finish(self) -> None:
        while self._unfilled:
            self._fill(self._unfilled.pop())

    def _live(self, value: Value) -> Any:
        return self.object_for(value) if type(value) is Ref else self._restorer.decode(value)

    def _complete(self, value: Value) -> Any:
        """With all that it holds in place, for one that is about to be read or hashed."""
        if type(value) is not Ref:
            return self._restorer.decode(value)
        outer, self._unfilled = self._unfilled, []
        try:
            found = self.object_for(value)
            self.finish()
            return found
        finally:
            self._unfilled += outer

    def object_for(self, number: int) -> Any:
        if number not in self._objects:
            self._objects[number] = self._find_or_make(number)
        return self._objects[number]

    def _find_or_make(self, number: int) -> Any:
        partners = self._restorer.partners
        node = self._nodes.get(number)
        partner = partners.get(number, _ABSENT)
        if node is None or node.kind in (*_HANDLES, Kind.UNREAD):
            if partner is _ABSENT:
                partner = self._restorer.built.get(number, _ABSENT)
            if partner is _ABSENT:
                raise Missing(node.type_name if node else "an object")
            return partner
        if node.kind in IMMUTABLE:
            return self._make_immutable(node)
        if node.kind is Kind.CONVERTED:
            found = self._convert(node, partner)
        elif node.kind in NUMERIC:
            found = self._numbers(number, node, partner)
        elif partner is not _ABSENT:
            found = partner
        elif node.kind is Kind.CLASS:
            return self._restorer.classes.find(node.facts["name"])
        elif node.kind in (Kind.SCOPE, Kind.CELL):
            raise Missing(node.type_name)
        else:
            found = building.empty_object(self._restorer.classes.find(node.type), node)
        if node.kind not in NUMERIC or tensors.is_weight(found):
            partners[number] = found
        if node.kind is not Kind.CONVERTED:
            self._unfilled.append(number)
        return found

    def _make_immutable(self, node: Node) -> Any:
        if node.kind is Kind.METHOD:
            owner = self._live(node.attributes["__self__"])
            function = self._live(node.attributes["__func__"])
            if type(function) is not str:
                return types.MethodType(function, owner)
            if type(owner) not in kinds.BASES or function.startswith("_"):
                raise Missing("a method")
            return getattr(owner, function)
        if node.kind is Kind.PARTIAL:
            keywords = self._complete(node.attributes["keywords"])
            return functools.partial(
                self._live(node.attributes["func"]), *map(self._live, node.items), **keywords
            )
        get = self._complete if node.kind is Kind.FROZENSET else self._live
        return building.sequence(self._restorer.classes.find(node.type), node, list(map(get, node.items)))

    def _convert(self, node: Node, partner: Any) -> Any:
        converter = converters.BY_NAME[node.facts["converter"]]
        if not node.items:
            raise Missing(node.type_name)
        form = self._complete(node.items[0])
        if partner is _ABSENT or converter.assign is None or converters.for_value(partner) is not converter:
            return converter.build(form)
        converter.assign(partner, form)
        return partner

    def _numbers(self, number: int, node: Node, partner: Any) -> Any:
        restorer = self._restorer
        if partner is not _ABSENT and node.data is None and "view" not in node.facts:
            return partner
        cls = restorer.classes.find(node.type)
        if "view" in node.facts:
            view = views.rebuild(self.object_for(node.facts["view"]["of"]), node.facts)
            return building.as_its_class(view, cls, node)
        device = self._devices.get(number) or building.usable_device(node.facts.get("device", "cpu"))
        if node.facts.get("wrapper"):
            return building.wrapper_tensor(cls, node, device)
        values = building.values_in(node)
        if partner is _ABSENT:
            partner = restorer.built.get(number, _ABSENT)
        old = restorer.start.nodes.get(number)
        has_moved = old is not None and old.facts.get("device") != node.facts.get("device")
        if partner is not _ABSENT and tensors.fits(partner, node.facts) and not has_moved:
            tensors.overwrite(partner, values)
            return partner
        new = tensors.build(values, node.facts, device)
        if partner is not _ABSENT and (tensors.is_weight(partner) or tensors.is_lazy(partner)):
            partner.data = new
            partner.__class__ = cls  # a lazy weight gets its shape
            return partner
        restorer.built[number] = building.as_its_class(new, cls, node)
        return restorer.built[number]

    def _fill(self, number: int) -> None:
        node = self._nodes[number]
        live = self._objects[number]
        old = self._restorer.start.nodes.get(number)
        if old and old.facts.get("becomes") == node.type and node.kind is Kind.OBJECT:
            live.__class__ = self._restorer.classes.find(node.type)
        new = self._restorer.today.graph.nodes.get(self._restorer.pairs.get(number, -1))
        now = contents_of(live, node.kind)
        self._fill_attributes(node, live, now.attributes, old or Node(node.kind), new or Node(node.kind))
        if node.kind is Kind.DICT:
            self._fill_mapping(node, live, now, old or Node(node.kind), new or Node(node.kind))
        elif node.kind in (Kind.LIST, Kind.DEQUE, Kind.SET):
            self._fill_items(node, live, now.items, old or Node(node.kind), new or Node(node.kind))
        elif "requires_grad" in node.facts and live.is_leaf and not live.is_inference():
            was_set_by_the_training = not old or old.facts.get("requires_grad") != node.facts["requires_grad"]
            if was_set_by_the_training or node.data is not None:
                live.requires_grad_(node.facts["requires_grad"])

    def _value(self, value: Value, old: Value, new: Value, now: Any) -> Any:
        """One value of a node.

        `old` is what the saved run began with there, `new` what this one began with, and `now` what is there.
        """
        if type(value) is not Token or value != SAME:
            return self._live(value)
        if new is _ABSENT:
            return self._live(old)
        if type(old) is Ref and old in self._nodes and self._restorer.pairs.get(old, new) == new:
            return self.object_for(old)
        if type(new) is Ref:
            return self._restorer.today.objects[new]
        encode = atoms.encoder_for(type(now))
        if encode and encode(now) == new:  # the object itself, since a token does not tell all about it
            return now
        return self._restorer.decode(new)

    def _note_missing(self, name: object, value: Value) -> None:
        """What cannot be kept at all was named when the copy was taken."""
        node = self._nodes.get(value) if type(value) is Ref else None
        if value == SAME or (node and node.kind in (Kind.OPAQUE, Kind.UNREAD)):
            return
        if node and node.kind is Kind.FUNCTION and "code" not in node.facts:
            return
        self.missing[name if type(name) is str and name.isidentifier() else "an item"] = None

    def _fill_attributes(self, node: Node, live: Any, now: dict[str, Any], old: Node, new: Node) -> None:
        changes = {}
        for name, value in node.attributes.items():
            todays = new.attributes.get(name, _ABSENT)
            is_gone = todays is _ABSENT and type(value) is Token and value == SAME
            if name == CLASS or (
                is_gone and node.kind is Kind.SCOPE and name not in self._restorer.uses.assigns
            ):
                continue
            current = now.get(name, _ABSENT)
            try:
                found = self._value(value, old.attributes.get(name), todays, current)
            except Missing:
                self._note_missing(name, value)
                if current is _ABSENT and node.kind is Kind.SCOPE and name in self._restorer.uses.reads:
                    self.missing[name] = None
                continue
            if found is not current:
                changes[name] = found
        extra = [name for name in now if name not in node.attributes and type(name) is str]
        if node.kind is Kind.SCOPE:
            live.update(changes, [name for name in extra if name in old.attributes and self._may_delete])
            return
        for name in extra:
            if name == "grad" and node.kind is Kind.TENSOR:
                live.grad = None
            elif name in old.attributes or not (
                node.kind in NUMERIC or self._is_a_setting(name, new.attributes)
            ):
                contents.delete_attribute(live, node.kind, name)
        for name, found in changes.items():
            if name == "grad" and node.kind is Kind.TENSOR:
                live.grad = found
            else:
                contents.set_attribute(live, node.kind, name, found)

    def _is_a_setting(self, key: Any, todays: Collection[Any]) -> bool:
        return self._restorer.keeps_new_settings and key in todays

    def _by_key(self, node: Node, is_todays: bool) -> dict[Any, Value]:
        found = {}
        for key, item in zip(node.keys, node.items, strict=True):
            with contextlib.suppress(Missing):
                if type(key) is not Ref:
                    found[self._restorer.decode(key)] = item
                elif is_todays:
                    found[self._restorer.today.objects[key]] = item
                elif key in self._restorer.pairs:
                    found[self._restorer.partners[key]] = item
        return found

    def _fill_mapping(self, node: Node, live: Any, now: Contents, old: Node, new: Node) -> None:
        current = dict(zip(now.keys, now.items, strict=True))
        before = self._by_key(old, is_todays=False)
        todays = self._by_key(new, is_todays=True)
        filled = {}
        for stored_key, value in zip(node.keys, node.items, strict=True):
            try:
                key = self._complete(stored_key)
            except Missing:
                self._note_missing(None, stored_key)
                continue
            try:
                filled[key] = self._value(value, before.get(key), todays.get(key, _ABSENT), current.get(key))
            except Missing:
                self._note_missing(key, value)
                if key in current:
                    filled[key] = current[key]
        for key, item in current.items():
            is_a_new_setting = (
                self._is_a_setting(key, todays) and key not in before and old.kind is not Kind.BULK
            )
            # A hook's key is a count that differs between kernels.
            is_a_hook = type(key) is int and callable(item) and len(filled) < len(node.keys)
            if key not in filled and (is_a_new_setting or is_a_hook):
                filled[key] = item
        contents.set_mapping(live, filled)

    def _fill_items(self, node: Node, live: Any, now: list[Any], old: Node, new: Node) -> None:
        items = []
        for index, value in enumerate(node.items):
            if type(value) is not Ref and type(value) is not Token:
                items.append(value)
                continue
            current = _at(now, index) if len(now) == len(node.items) else _ABSENT
            try:
                if node.kind is Kind.SET:
                    items.append(self._complete(value))
                else:
                    items.append(self._value(value, _at(old.items, index), _at(new.items, index), current))
            except Missing:
                self._note_missing(None, value)
                if current is not _ABSENT:
                    items.append(current)
                elif now:
                    return  # it is left as it is, and not with a gap
        contents.set_items(live, node.kind, items)


def _at(items: list[Any], index: int) -> Any:
    return items[index] if index < len(items) else _ABSENT
