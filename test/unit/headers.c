/* The public headers are C99. */
#include "attnc/compiler.h"
#include "attnc/simulator.h"
