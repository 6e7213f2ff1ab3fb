"""The correction of FedProx."""

from localsgd_common.update.stage import Correction, Request, Term


class Proximal(Correction):
    """gradient += μ(y − x), which pulls the site's weights y towards the global weights x."""

    name = "proximal"

    def begin(self, request: Request, term: Term) -> Term:
        return Term(proximal=request.start.plan.proximal)
