"""A bit budget and fedgap's logs for an existing Flower app, with one line on each side.

    app = ClientApp(mods=[budget_mod])                              # the client
    grid = BudgetGrid(grid, "runs/my-app", bits_per_parameter=2)    # the server, first in main

Names are imported lazily, so that a client loads no server code.
"""

from typing import TYPE_CHECKING

from fedgap import _create_lazy_accessors

if TYPE_CHECKING:
    from fedgap.client.flower.budget_mod import budget_mod as budget_mod
    from fedgap.server.flower.budget_grid.grid import BudgetGrid as BudgetGrid
    from fedgap.server.flower.budget_grid.grid import with_budget as with_budget

_GRID_MODULE = "server.flower.budget_grid.grid"
_EXPORT_MODULES = {
    "BudgetGrid": _GRID_MODULE,
    "budget_mod": "client.flower.budget_mod",
    "with_budget": _GRID_MODULE,
}
__getattr__, __dir__ = _create_lazy_accessors(__name__, _EXPORT_MODULES)
