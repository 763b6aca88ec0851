"""Why a projection changes sign over layers: where, by what cause, who writes each sign, and whether it matters."""
