"""What the routers do with a text."""

from moelm.analysis.analysis import Analysis
from moelm.analysis.statistics import RoutingStatistics
from moelm.analysis.trace import Trace, trace

__all__ = ["Analysis", "RoutingStatistics", "Trace", "trace"]
