"""The parts of self-play that are useful on their own: matchmaking, results and ratings."""

from rl_engine.algorithms.league.matchmaking import pfsp
from rl_engine.algorithms.league.ratings import WinTable, elo_ratings

__all__ = ["WinTable", "elo_ratings", "pfsp"]
