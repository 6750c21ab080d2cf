"""One module for each rule: its record, its plain model and its vector form."""

from tiletwin._units.matrix.rule import Rule
from tiletwin._units.matrix.rules.aligned import Aligned
from tiletwin._units.matrix.rules.complement import Complement
from tiletwin._units.matrix.rules.exact import Exact
from tiletwin._units.matrix.rules.fma import FmaChain
from tiletwin._units.matrix.rules.grouped import Grouped
from tiletwin._units.matrix.rules.integer import IntegerSum
from tiletwin._units.matrix.rules.late_c import LateC
from tiletwin._units.matrix.rules.pairwise import Pairwise
from tiletwin._units.matrix.rules.runs import Runs
from tiletwin._units.matrix.rules.tailed import Tailed

RULES: dict[str, type[Rule]] = {
    rule.name: rule
    for rule in (Aligned, LateC, Exact, Pairwise, FmaChain, Complement, Grouped, Tailed, Runs, IntegerSum)
}
