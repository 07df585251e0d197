"""Rules that decide which drafts to keep."""

from jspec.rules.aligned import Aligned
from jspec.rules.base import Rule
from jspec.rules.coupled import Coupled
from jspec.rules.rejection import Rejection
from jspec.rules.target_only import TargetOnly
from jspec.rules.traversal import Traversal
from jspec.rules.typical import Typical

__all__ = ["Aligned", "Coupled", "Rejection", "Rule", "TargetOnly", "Traversal", "Typical"]
