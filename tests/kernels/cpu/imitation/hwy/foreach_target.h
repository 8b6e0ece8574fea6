// Stands in for the header of this name. There is one target, so no file includes itself again.
#pragma once

#include "hwy/highway.h"
#include "hwy/integers.h"
