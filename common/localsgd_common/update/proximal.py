"""The correction of FedProx."""

from localsgd_common.update.stage import Briefing, Correction, Term


class Proximal(Correction):
    """gradient += μ(y − x), which pulls the site's weights y towards the global weights x."""

    name = "proximal"

    def begin(self, briefing: Briefing, term: Term) -> Term:
        return Term(proximal=briefing.start.plan.proximal)
