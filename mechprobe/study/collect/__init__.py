"""From a study to its measurements. Each module is one step of docs/method.md, and `pipeline` puts them in order."""
