// Parallel loops on a thread pool that belongs to someone else.
#pragma once

#include <cstdint>
#include <functional>

namespace jspec {

class Threads {
 public:
  using Schedule = std::function<void(std::function<void()>)>;

  // `schedule` runs a function on one of the pool's `count` threads.
  Threads(int64_t count, Schedule schedule);

  // For loops within a task, which stay on its thread.
  static Threads alone() { return Threads(1, nullptr); }

  // How many threads are worth waking for `work`, counted in multiplications.
  int64_t worth(int64_t work) const;

  // Calls `task(i)` for each i below `count`. A thread's indices are mostly consecutive.
  // What a task throws is thrown here, once no thread is in the loop.
  template <class Task>
  void for_each(int64_t count, int64_t work, const Task& task) const {
    run(count, work, &task,
        [](const void* task, int64_t i) { (*static_cast<const Task*>(task))(i); });
  }

 private:
  void run(int64_t count, int64_t work, const void* task, void (*call)(const void*, int64_t)) const;

  int64_t count_;
  Schedule schedule_;
};

}  // namespace jspec
