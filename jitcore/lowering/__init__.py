"""From kernels, which say what each lane computes, to programs, which say what threads do."""
