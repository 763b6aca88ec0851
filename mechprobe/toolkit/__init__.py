"""Reading, sampling, directions and interventions. Nothing here knows of personas."""
