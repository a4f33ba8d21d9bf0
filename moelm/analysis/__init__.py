"""What the routers do with a text."""

from moelm.analysis.statistics import RoutingStatistics
from moelm.analysis.trace import Trace, trace

__all__ = ["RoutingStatistics", "Trace", "trace"]
