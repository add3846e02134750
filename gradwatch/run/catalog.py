"""This module lists every rule by name, for `gradwatch explain` and for checking the names in settings.

It includes the rules of the experiments, which a watch runs only on request.
"""

from gradwatch.experiments.rules import EXPERIMENT_RULES
from gradwatch.rules import CORE_RULES
from gradwatch.rules.engine.rule import Rule

RULES: dict[str, type[Rule]] = {rule.name: rule for rule in (*CORE_RULES, *EXPERIMENT_RULES)}
