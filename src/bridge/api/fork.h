// Makes fork() safe, so that a child process can build models of its own. The models that it inherits have lost their
// threads, and stay unusable.
#pragma once

#include <mutex>

namespace bridge {

// While an object of this class exists, fork() waits. Hold one while a session is built or destroyed, since that
// changes the library's process-wide tables.
class ForkLock {
 public:
  ForkLock();

 private:
  std::lock_guard<std::mutex> lock_;
};

}  // namespace bridge
