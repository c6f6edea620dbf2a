from maskwright.config.architecture import Embedding as Embedding
from maskwright.config.architecture import Similarity as Similarity
