from . import figures as figures
from .commands.opened import Run as Run
from .commands.run import run_study as run_study
from .errors import MechprobeError as MechprobeError
from .stats.intervals import summarise as summarise
from .study.input.files import load_pairs as load_pairs
from .study.input.files import load_probes as load_probes
from .study.input.files import load_questions as load_questions
from .study.input.studyfile import Study as Study
from .study.steps.rank import detect_persona as detect_persona
from .study.steps.rank import rank_probes as rank_probes
from .text.prompts import mark as mark
from .toolkit.contrast import contrast as contrast
from .toolkit.directions.direction import Direction as Direction
from .toolkit.directions.fitting import fit_direction as fit_direction
from .toolkit.interventions.attribution import attribute as attribute
from .toolkit.interventions.patching import patch as patch
from .toolkit.interventions.steering_sweep import steering_sweep as steering_sweep
from .toolkit.load import load as load
from .toolkit.model import Model as Model
from .toolkit.readouts.readouts import Activations as Activations
from .toolkit.readouts.readouts import LogOdds as LogOdds
from .toolkit.readouts.readouts import LogProb as LogProb
from .toolkit.readouts.readouts import Projection as Projection
from .toolkit.readouts.readouts import Readout as Readout

__version__: str
