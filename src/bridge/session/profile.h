// The time that each step of the last run took.
#pragma once

#include <chrono>
#include <string>
#include <string_view>

namespace bridge {

class Profile {
 public:
  class Timer {
   public:
    Timer(Profile &profile, std::string_view type, std::string_view name)
        : profile_(profile), type_(type), name_(name), start_(profile.enabled ? Clock::now() : Clock::time_point()) {}
    ~Timer() noexcept(false) {
      if (!profile_.enabled || std::uncaught_exceptions()) return;
      const auto nanoseconds = std::chrono::nanoseconds(Clock::now() - start_).count();
      profile_.text.append(std::to_string(nanoseconds))
          .append(1, '\x1f')
          .append(type_)
          .append(1, '\x1f')
          .append(name_)
          .append(1, '\x1e');
    }

   private:
    using Clock = std::chrono::steady_clock;
    Profile &profile_;
    std::string_view type_, name_;
    Clock::time_point start_;
  };

  bool enabled = false;
  std::string text;  // In the form that MSBridgeGetProfile describes.
};

}  // namespace bridge
