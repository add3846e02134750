"""This module holds every rule by name, for explaining rules and checking settings. A watch runs the experiments' only
on request."""

from gradwatch.experiments.rules import EXPERIMENT_RULES
from gradwatch.rules import CORE_RULES
from gradwatch.rules.engine.rule import Rule

RULES: dict[str, type[Rule]] = {rule.name: rule for rule in (*CORE_RULES, *EXPERIMENT_RULES)}
