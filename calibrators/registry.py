"""The calibrators, by name."""

from calibrators.calibrator import Calibrator
from calibrators.max import Max
from calibrators.mse import Mse

CALIBRATORS: dict[str, Calibrator] = {calibrator.name: calibrator for calibrator in (Max(), Mse())}
