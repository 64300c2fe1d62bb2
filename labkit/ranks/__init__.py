"""Start, feed, watch and stop process groups. Nothing here knows about models.

caller    group -> supervisor -> a site (`local`, or `cluster` with a local one on each host)
template  template_server: imports torch once, forks the ranks, reaps them; `plain` says who need not wait for it
rank      worker runs the calls; watcher answers "what are you doing?" from a second thread
"""

from labkit.ranks.context import device, mesh, split
from labkit.ranks.failure import NotReproduced, RankFailure
from labkit.ranks.group import Group, Run, launch, reproduce
from labkit.ranks.options import LaunchOptions
from labkit.ranks.template import preload

__all__ = [
    "Group",
    "LaunchOptions",
    "NotReproduced",
    "RankFailure",
    "Run",
    "device",
    "launch",
    "mesh",
    "preload",
    "reproduce",
    "split",
]
