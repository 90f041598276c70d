// Lets a forked child build models of its own. Those of its parent have lost their threads, and stay unusable.
#pragma once

#include <mutex>

namespace bridge {

// Holds off fork() while the library's process-wide tables change: when a session is built or destroyed.
class NoFork {
 public:
  NoFork();

 private:
  std::lock_guard<std::mutex> lock_;
};

}  // namespace bridge
