"""Writes a training program, as notebook cells, from a seed."""

import ast
import random
import re
import string
import textwrap
from dataclasses import dataclass, replace
from enum import IntEnum

from tests.kernels.checkpoint.generated import parts
from tests.kernels.checkpoint.generated.parts import Part

# One program in so many uses something that cannot be kept. They are evenly spaced, so that a short run has
# no more than its share.
CANNOT_BE_KEPT_EVERY = 30


@dataclass(frozen=True)
class Program:
    seed: int
    traits: list[str]
    module: str  # the text of helpers.py, if there is one
    setup: list[str]
    train: str
    result: str

    def __str__(self):
        sections = [f"# Program {self.seed}: {'; '.join(self.traits)}"]
        if self.module:
            sections.append(f"# %% helpers.py\n{self.module}")
        for cell in self.setup:
            sections.append(f"# %% set-up\n{cell}")
        sections.append(f"# %% train\n{self.train}")
        sections.append(f"# %% result\n{self.result}")
        return "\n\n".join(sections)


class Place(IntEnum):
    """Where a variable is first bound, in the order in which these run."""

    SETUP_CELL = 0
    TRAIN_CELL = 1
    CONSTRUCTOR = 2
    FUNCTION = 3


@dataclass(frozen=True)
class Home:
    place: Place
    pattern: str = "{}"  # how the variable is written
    owner: str = ""  # the statement that makes its container


GLOBAL = Home(Place.SETUP_CELL)
LOCAL = Home(Place.FUNCTION)
CELL_HOMES = [
    GLOBAL,
    GLOBAL,
    GLOBAL,
    Home(Place.SETUP_CELL, "box.{}", "box = types.SimpleNamespace()"),
    Home(Place.SETUP_CELL, "bag['{}']", "bag = {}"),
    Home(Place.SETUP_CELL, "Shared.{}", "class Shared:\n    pass"),
    Home(Place.TRAIN_CELL),
    Home(Place.TRAIN_CELL),
]
MODULE_HOME = Home(Place.SETUP_CELL, "helpers.{}")
FUNCTION_HOMES = [LOCAL] * 6 + [Home(Place.FUNCTION, "own['{}']", "own = {}")]
METHOD_HOMES = [Home(Place.CONSTRUCTOR, "self.{}")] * 8


def generate(seed):
    return ProgramWriter(seed).write()


def block(*pieces):
    """Join pieces of code, each without its margin."""
    return "\n".join(textwrap.dedent(piece).strip("\n") for piece in pieces if piece.strip())


def fill(template, **blocks):
    """Put each block in place of the line that is its name, at that line's depth."""
    lines = []
    for line in block(template).splitlines():
        name = line.strip()
        if name not in blocks:
            lines.append(line)
        elif blocks[name]:
            lines.append(textwrap.indent(blocks[name], line.removesuffix(name)))
    return "\n".join(lines)


def indented(header, *body):
    return f"{header}\n{textwrap.indent(block(*body) or 'pass', '    ')}"


def assigned_names(code):
    names = [node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)]
    return {node.id for node in names if isinstance(node.ctx, ast.Store)}


def defined_names(code):
    """The functions and classes that `code` defines, named tuples included."""
    return re.findall(r"^(?:def |class |(?=[A-Z]\w* = ))(\w+)", code, re.MULTILINE)


class ProgramWriter:
    def __init__(self, seed):
        self.seed = seed
        self.dice = random.Random(seed)
        self.traits = []
        self.parts = []  # each with the place where it is created
        self.homes = {}  # by the variable's name
        self.container = self.pick(["top level", "top level", "function", "function", "method"])
        self.has_module = self.chance(0.4, "user's module")
        self.available = {""}  # what a part may need
        self.forward = "$model(x)"
        self.parameters = "$model.parameters()"

    def pick(self, names):
        name = self.dice.choice(list(names))
        self.traits.append(name)
        return name

    def chance(self, probability, trait):
        if self.dice.random() >= probability:
            return False
        self.traits.append(trait)
        return True

    def write(self):
        self.add_model()
        self.add_state()
        training = self.write_training(self.write_loop())
        definitions, module = self.write_definitions()
        seeds = f"torch.manual_seed({self.seed})\nnp.random.seed({self.seed})\nrandom.seed({self.seed})"
        setup = [
            block(parts.IMPORTS, "from bookkeeping import summary, tick", definitions),
            block(seeds, parts.DATA, f"epochs = {self.dice.randint(3, 4)}", self.creation(Place.SETUP_CELL)),
        ]
        *functions, calls = training
        if functions and self.chance(0.5, "defined in an earlier cell"):
            setup.append(block(*functions))
            functions = []
        train = block(self.creation(Place.TRAIN_CELL), *functions, calls)
        result = block(
            "print(*outcomes, sep='\\n')",
            f"print({self.summary(Place.TRAIN_CELL)})",
            "print(torch.rand(1).item(), np.random.rand(), random.random())",
        )
        return Program(self.seed, self.traits, module, setup, train, result)

    # The state, and where it lives

    def add(self, part):
        """Choose a home for the part's variables, no earlier than those that they are made from."""
        names = re.findall(r"\$(\w+)", part.create)
        earliest = max([self.homes[name].place for name in names if name in self.homes], default=0)
        homes = list(CELL_HOMES)
        if self.has_module:
            homes += [MODULE_HOME, MODULE_HOME]
        if self.container != "top level":
            homes += FUNCTION_HOMES
        if self.container == "method":
            homes += METHOD_HOMES
        home = self.dice.choice([home for home in homes if home.place >= earliest])
        for name in names:
            self.homes.setdefault(name, home)
        self.parts.append((part, home))

    def add_model(self):
        if self.chance(0.15, "plain tensors as weights"):
            self.add(parts.PLAIN_WEIGHTS)
            self.forward = parts.PLAIN_WEIGHTS.code
            self.parameters = "[$weight, $bias]"
            by_hand = self.chance(0.5, "update by hand")
        else:
            self.add(replace(parts.MODULES[self.pick(parts.MODULES)], result="[$model, $model.training]"))
            self.available.add("module")
            by_hand = self.chance(0.05, "update by hand")
        if not by_hand:
            optimizer = self.dice.choice(parts.OPTIMIZERS).replace("PARAMETERS", self.parameters)
            self.add(Part(create=f"$optimizer = {optimizer}", result="$optimizer"))
            self.available.add("optimizer")

    def add_state(self):
        self.add(Part(create="$history = []", epoch_end="$history.append(running)", result="$history"))
        if "optimizer" in self.available and self.dice.random() < 0.6:
            self.add(parts.SCHEDULES[self.pick(parts.SCHEDULES)])
        possible = [name for name, part in parts.STATE.items() if part.needs in self.available]
        for name in self.dice.sample(possible, self.dice.randint(1, 4)):
            self.traits.append(name)
            self.add(parts.STATE[name])
        if self.seed % CANNOT_BE_KEPT_EVERY == 24:
            self.add(parts.CANNOT_BE_KEPT[self.pick(parts.CANNOT_BE_KEPT)])

    def resolve(self, code):
        written = {name: home.pattern.format(name) for name, home in self.homes.items()}
        return string.Template(code).substitute(written)

    def gather(self, field):
        return block(*[getattr(part, field) for part, _ in self.parts])

    def creation(self, place):
        here = [(part, home) for part, home in self.parts if home.place == place and part.create]
        owners = sorted({home.owner for _, home in here})
        return self.resolve(block(*owners, *[part.create for part, _ in here]))

    def summary(self, latest, *more):
        """A call that describes all the state that is created at `latest` or before."""
        arguments = []
        for part, _ in self.parts:
            names = re.findall(r"\$(\w+)", part.result)
            if part.result and all(self.homes[name].place <= latest for name in names):
                label = names[0] if names else re.match(r"\w+", part.result)[0]
                arguments.append(f"{label}={part.result}")
        return self.resolve(f"summary({', '.join([*arguments, *more])})")

    def write_definitions(self):
        """Return the code for the first cell, and for the user's module."""
        definitions = self.gather("define")
        if not self.has_module:
            return block(definitions, self.gather("setup")), ""
        imports = ["import helpers"]
        for name in defined_names(definitions):
            imports.append(f"from helpers import {name}")
        return block(*imports, self.gather("setup")), block(parts.IMPORTS, definitions)

    def define(self, header, body, nested=False):
        """Write a function, which declares the outer variables that it binds."""
        body = self.resolve(body)
        outer = [name for name in sorted(assigned_names(body)) if name in self.homes]
        declarations = []
        for name in outer:
            if self.homes[name].place <= Place.TRAIN_CELL:
                declarations.append(f"global {name}")
            elif nested:
                declarations.append(f"nonlocal {name}")
        return indented(header, *declarations, body)

    # The loop

    def write_loop(self):
        """Return one training, which leaves its description in `outcome`."""
        flat = self.dice.random() < 0.2
        shapes = parts.FLAT_LOOPS if flat else parts.BATCH_LOOPS
        template = shapes[self.pick(shapes)]
        if "LOADER" in template:
            template = template.replace("LOADER", self.add_loader())
        stops_early = self.chance(0.2, "early stopper")
        if stops_early:
            self.add(parts.EARLY_STOPPER)

        steps = fill(template.replace("FORWARD", self.forward), **self.write_step())
        epoch_end = self.gather("epoch_end")
        if stops_early:
            epoch_end = block(epoch_end, indented("if $stopper.should_stop(running):", self.write_exit()))

        last_values = ["epoch=epoch", "running=running", "loss=loss"]
        if flat:
            loop = fill(steps, EPOCH_END=block(epoch_end, "running = 0.0"))
        else:
            function = ""
            epoch = block("running = 0.0", steps)
            if self.chance(0.25, "epoch function"):
                function = self.define("def run_epoch():", block(epoch, "return running"), nested=True)
                epoch = "running = run_epoch()"
                last_values.remove("loss=loss")
            outer = parts.EPOCH_LOOPS[self.pick(parts.EPOCH_LOOPS)]
            loop = block(function, fill(outer, EPOCH=block(epoch, epoch_end)))
        return self.resolve(block(loop, f"outcome = {self.summary(Place.FUNCTION, *last_values)}"))

    def add_loader(self):
        if self.chance(0.03, "two workers"):
            loader = parts.WORKERS
        else:
            loader = parts.LOADERS[self.pick(parts.LOADERS)]
        self.add(loader)
        return loader.code

    def write_exit(self):
        if self.container != "top level" and self.chance(0.6, "early return"):
            return f"return {self.summary(Place.FUNCTION, 'epoch=epoch')}"
        return "break"

    def write_step(self):
        """Return the blocks that a loop's template can ask for."""
        clear = ""
        if "optimizer" not in self.available:
            update = block(parts.UPDATE_BY_HAND.replace("PARAMETERS", self.parameters))
        elif self.dice.random() < 0.5:
            update = "$optimizer.step()\n$optimizer.zero_grad()"
        else:
            update = "$optimizer.step()"
            clear = "$optimizer.zero_grad()"
        update_and_clear = block(update, clear)
        if self.chance(0.15, "gradient accumulation"):
            self.add(Part(create="$pending = 0", result="$pending"))
            update = block("$pending += 1", indented("if $pending % 4 == 0:", update_and_clear))
            update_and_clear = update
            clear = ""

        backward = block(
            self.gather("before"),
            f"loss = scale * ({self.forward} - y).square().mean()",
            "loss.backward()",
            "tick()",
            "running += loss.item()",
        )
        has_modes = "module" in self.available
        return {
            "STEP": block(clear, backward, update, self.gather("after")),
            "BACKWARD": backward,
            "UPDATE": block(update_and_clear, self.gather("after")),
            "TRAIN_MODE": "$model.train()" if has_modes else "pass",
            "EVAL_MODE": "$model.eval()" if has_modes else "pass",
        }

    # The stages

    def write_training(self, loop):
        """Return any definitions, and last the code that trains and leaves a list in `outcomes`."""
        if self.container == "top level":
            first = block("scale = 1.0", loop, "outcomes = [outcome]")
            if not self.chance(0.25, "two stages"):
                return [first]
            return [block(first, self.write_interlude(), "scale = 0.5", loop, "outcomes.append(outcome)")]

        body = block(self.creation(Place.FUNCTION), loop, "return outcome")
        if self.container == "function":
            return [self.define("def fit(scale):", body), self.write_calls("fit")]
        constructor = indented("def __init__(self):", self.creation(Place.CONSTRUCTOR))
        trainer = indented("class Trainer:", constructor, self.define("def fit(self, scale):", body))
        return [trainer, block("trainer = Trainer()", self.write_calls("trainer.fit"))]

    def write_calls(self, fit):
        once = f"outcomes = [{fit}(1.0)]"
        if self.dice.random() < 0.5:
            return once
        stages = {
            "two stages": block(once, self.write_interlude(), f"outcomes.append({fit}(0.5))"),
            "trials through map": f"outcomes = list(map({fit}, [1.0, 0.5, 0.25]))",
            "trials in a comprehension": f"outcomes = [{fit}(scale) for scale in (1.0, 0.5)]",
            "trials in a loop": f"outcomes = []\nfor trial in (1.0, 0.5):\n    outcomes.append({fit}(trial))",
        }
        return stages[self.pick(stages)]

    def write_interlude(self):
        """Code between two stages, which reads the first one's state and changes it."""
        lines = [f"outcomes.append({self.summary(Place.TRAIN_CELL, 'draw=torch.rand(1)')})"]
        weights = self.homes.get("model") or self.homes["weight"]
        if weights.place <= Place.TRAIN_CELL:
            lines.append(f"for shrunk in {self.parameters}:\n    shrunk.data.mul_(0.9)")
        return self.resolve(block(*lines))
