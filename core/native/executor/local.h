/* The attempts of a fetch from a local folder, which workers run. All of it needs the lock. */
#pragma once

#include "executor/fetch.h"

typedef struct LocalRead LocalRead;

void local_start(Fetch *fetch, double pause);
/* Its fetch has ended. It is freed now, or when its worker returns. */
void local_detach(LocalRead *read);
