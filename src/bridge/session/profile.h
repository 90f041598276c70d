// The profiler behind MSBridgeGetProfile. It records the time that each step of the last run took, as text.
#pragma once

#include <chrono>
#include <string>
#include <string_view>

namespace bridge {

class Profile {
 public:
  // Times its own scope, and appends a record to the profile if that is enabled and the scope ends without an
  // exception.
  class Timer {
   public:
    Timer(Profile &profile, std::string_view type, std::string_view name)
        : profile_(profile), type_(type), name_(name), start_(profile.enabled ? Clock::now() : Clock::time_point()) {}
    // Appending can throw std::bad_alloc.
    ~Timer() noexcept(false) {
      if (!profile_.enabled || std::uncaught_exceptions()) return;
      const auto nanoseconds = std::chrono::nanoseconds(Clock::now() - start_).count();
      profile_.text.append(std::to_string(nanoseconds)).push_back(kFieldSeparator);
      profile_.text.append(type_).push_back(kFieldSeparator);
      profile_.text.append(name_).push_back(kRecordSeparator);
    }

   private:
    using Clock = std::chrono::steady_clock;
    static constexpr char kFieldSeparator = '\x1f';
    static constexpr char kRecordSeparator = '\x1e';

    Profile &profile_;
    std::string_view type_, name_;
    Clock::time_point start_;
  };

  bool enabled = false;
  std::string text;  // In the form that MSBridgeGetProfile describes.
};

}  // namespace bridge
