#include "scheduler/plan/machine.h"

#include <sys/resource.h>
#include <sys/statvfs.h>
#include <unistd.h>

namespace cistern {

Machine InspectMachine() {
  Machine machine{.physical_bytes = int64_t{sysconf(_SC_PHYS_PAGES)} * getpagesize(),
                  .num_cpus = CountCpus()};
  const CgroupLimits limits = ReadCgroupLimits("/");
  if (limits.memory_bytes < machine.physical_bytes) {
    machine.cgroup_bytes = limits.memory_bytes;
    machine.cgroup_is_throttled = limits.memory_is_throttled;
  }
  if (struct statvfs shm{}; statvfs("/dev/shm", &shm) == 0 && shm.f_blocks > 0) {
    machine.shm_bytes = static_cast<int64_t>(shm.f_blocks * shm.f_frsize);
  }
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0 && files.rlim_max != RLIM_INFINITY) {
    machine.max_open_files = static_cast<int64_t>(files.rlim_max);
  }
  return machine;
}

}  // namespace cistern
