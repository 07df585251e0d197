from jspec import drafters, models, rules, schedules
from jspec.decode import *
from jspec.noise import gumbel_noise
from jspec.sampling import Sampling
from jspec.tree import Tree
from jspec.verify import Verdict, verify
