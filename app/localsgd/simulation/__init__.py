"""Try algorithms and settings in one process, before asking anyone to join."""

from localsgd.simulation.problem import Problem
from localsgd.simulation.result import LeftOut, Point, Result
from localsgd.simulation.simulator import Simulation, simulate
from localsgd.simulation.splits import split_rows

__all__ = ["LeftOut", "Point", "Problem", "Result", "Simulation", "simulate", "split_rows"]
