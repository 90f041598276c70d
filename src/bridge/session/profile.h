// The profiler behind MSBridgeGetProfile. It records the time that each step of the last run took, as text.
#pragma once

#include <chrono>
#include <string>

namespace bridge {

struct Profile {
  // Calls `run_step`, and appends a record of it if profiling is enabled.
  template <class Body>
  void Time(std::string_view type, std::string_view name, const Body &run_step) {
    if (!enabled) return run_step();
    constexpr char kFieldEnd = '\x1f', kRecordEnd = '\x1e';
    const auto start = std::chrono::steady_clock::now();
    run_step();
    const std::chrono::nanoseconds time = std::chrono::steady_clock::now() - start;
    text += std::to_string(time.count()) + kFieldEnd + std::string(type) + kFieldEnd + std::string(name) + kRecordEnd;
  }

  bool enabled = false;
  std::string text;  // In the form that MSBridgeGetProfile describes.
};

}  // namespace bridge
