"""Why a projection changes sign over layers: where, whose, by what, and whether it matters."""
