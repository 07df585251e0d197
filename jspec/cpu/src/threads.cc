#include "threads.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <memory>
#include <thread>
#include <utility>

namespace jspec {
namespace {

constexpr int64_t kMostThreads = 256;
constexpr int64_t kWorkPerThread = 1 << 16;
// Waking a thread takes about as long as a small model's whole product, and the next loop is
// seldom far. So a helper waits this long before it gives its thread back to the pool.
constexpr std::chrono::microseconds kLinger{50};
constexpr int64_t kTurnsBeforeYielding = 256;

void pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// One turn of a wait. A long one gives way, since the thread it waits for may need this core.
void spin(int64_t turn) { turn < kTurnsBeforeYielding ? pause() : std::this_thread::yield(); }

// The helpers of one calling thread. Each thread starts on its own share of a loop, so that its
// reads are sequential, and then takes what is left of the others'.
class Crew : public std::enable_shared_from_this<Crew> {
 public:
  void run(int64_t count, int64_t threads, const void* task, void (*call)(const void*, int64_t),
           const Threads::Schedule& schedule) {
    task_ = task, call_ = call, threads_ = threads, arrivals_ = 1;
    for (int64_t t = 0; t < threads; ++t) {
      shares_[t].next.store(count * t / threads, std::memory_order_relaxed);
      shares_[t].end = count * (t + 1) / threads;
    }
    door_ += kLoop + kOpen;
    attempt([&] {
      for (; helpers_ < threads - 1; ++helpers_) {
        schedule([crew = shared_from_this()] { crew->help(); });
      }
    });
    work(0);
    // A helper that the pool has yet to start is not waited for, so a busy pool can't deadlock.
    door_ -= kOpen;
    for (int64_t turn = 0; door_ % kOpen != 0; ++turn) spin(turn);
    if (has_failed_) {
      has_failed_ = false;
      std::rethrow_exception(std::exchange(failure_, nullptr));
    }
  }

 private:
  // From its low bits up, `door_` counts the helpers in the loop, whether more may enter, and
  // loops.
  static constexpr uint64_t kOpen = 1 << 16, kLoop = 1 << 17;

  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  void help() {
    using Clock = std::chrono::steady_clock;
    uint64_t finished = 0;
    auto deadline = Clock::now() + kLinger;
    for (int64_t turn = 0;; spin(turn++)) {
      uint64_t door = door_;
      if ((door & kOpen) && door / kLoop != finished) {
        if (!door_.compare_exchange_weak(door, door + 1)) continue;
        if (int64_t own = arrivals_++; own < threads_) work(own);
        --door_;
        finished = door / kLoop, deadline = Clock::now() + kLinger, turn = 0;
      } else if (!(door & kOpen) && Clock::now() > deadline) {
        --helpers_;
        return;
      }
    }
  }

  void work(int64_t own) {
    attempt([&] {
      for (int64_t t = 0; t < threads_; ++t) {
        Share& share = shares_[(own + t) % threads_];
        while (share.next.load(std::memory_order_relaxed) < share.end) {
          if (int64_t i = share.next++; i < share.end) call_(task_, i);
        }
      }
    });
  }

  // Keeps the first exception for `run`. On a pool's thread it would end the process, and on the
  // caller's it would destroy the task while helpers still use it.
  template <class Action>
  void attempt(const Action& action) {
    try {
      action();
    } catch (...) {
      if (!has_failed_.exchange(true)) failure_ = std::current_exception();
    }
  }

  alignas(64) std::atomic<uint64_t> door_{0};
  std::atomic<int64_t> helpers_{0}, arrivals_{0};
  const void* task_ = nullptr;
  void (*call_)(const void*, int64_t) = nullptr;
  int64_t threads_ = 0;
  std::atomic<bool> has_failed_{false};
  std::exception_ptr failure_;
  Share shares_[kMostThreads];
};

}  // namespace

Threads::Threads(int64_t count, Schedule schedule)
    : count_(std::clamp<int64_t>(count, 1, kMostThreads)), schedule_(std::move(schedule)) {}

int64_t Threads::worth(int64_t work) const {
  return std::clamp<int64_t>(work / kWorkPerThread, 1, count_);
}

void Threads::run(int64_t count, int64_t work, const void* task,
                  void (*call)(const void*, int64_t)) const {
  if (int64_t threads = std::min(worth(work), count); threads > 1) {
    thread_local auto crew = std::make_shared<Crew>();
    crew->run(count, threads, task, call, schedule_);
  } else {
    for (int64_t i = 0; i < count; ++i) call(task, i);
  }
}

}  // namespace jspec
