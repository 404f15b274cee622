; The native part of thread_pool.py, which fills in the names after a dollar sign.
;
; A pool is a row of cache lines: the words that kernels use (see Post), the launch's state,
; and one slot for each thread. A slot's state is 0 while awake, 1 once called, and 2 while asleep.
; The gate holds 1 while it is open, and 2 for each worker inside. After the slots, each chunk
; has a mark: the number of the last launch in which it was announced.

%Slot = type { i64, ptr, ptr, i64, i64, [3 x i64] }  ; state, lock, pool, thread, has worked
%Pool = type { [8 x i64], i64, i64, ptr, ptr, i32, [3 x i64], [0 x %Slot] }
             ; Post, gate, cancelled, job, Python's thread state, time of the last poll, launches

define internal i64 @field(ptr %job, i64 %position) {
  %at = getelementptr i64, ptr %job, i64 %position
  %value = load i64, ptr %at
  ret i64 %value
}

define internal void @run(ptr %job, ptr %pool, i64 %thread, i64 %chunk) {
  %at = getelementptr i64, ptr %job, i64 $KERNEL
  %kernel = load ptr, ptr %at
  call void %kernel(ptr %job, ptr %pool, i64 %thread, i64 %chunk)
  ret void
}

; Whether to stop. Now and then the caller takes the GIL, so that signal handlers can run.
define internal i1 @poll(ptr %pool, i64 %thread) {
  %cancelled.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %cancelled = load atomic i64, ptr %cancelled.at monotonic, align 8
  %stop = icmp ne i64 %cancelled, 0
  %excuses = or i64 %cancelled, %thread
  %responsible = icmp eq i64 %excuses, 0
  br i1 %responsible, label %look, label %done
look:
  %last.at = getelementptr %Pool, ptr %pool, i64 0, i32 5
  %last = load i32, ptr %last.at
  %now = call i32 @clock()
  %elapsed = sub i32 %now, %last
  %due = icmp ugt i32 %elapsed, $TICKS
  %job.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %job = load ptr, ptr %job.at
  %function.at = getelementptr i64, ptr %job, i64 $ON_POLL
  %function = load ptr, ptr %function.at
  %stoppable = icmp ne ptr %function, null
  %wanted = and i1 %due, %stoppable
  br i1 %wanted, label %check, label %done
check:
  store i32 %now, ptr %last.at
  %python.at = getelementptr %Pool, ptr %pool, i64 0, i32 4
  %python = load ptr, ptr %python.at
  call void @PyEval_RestoreThread(ptr %python)
  %status = call i32 @PyErr_CheckSignals()
  %quiet = icmp eq i32 %status, 0
  br i1 %quiet, label %ask, label %answer
ask:
  %result = call ptr @PyObject_CallNoArgs(ptr %function)
  %failed = icmp eq ptr %result, null
  call void @Py_DecRef(ptr %result)
  br label %answer
answer:
  %raised = phi i1 [true, %check], [%failed, %ask]
  call ptr @PyEval_SaveThread()
  %flag = zext i1 %raised to i64
  store atomic i64 %flag, ptr %cancelled.at monotonic, align 8
  ret i1 %raised
done:
  ret i1 %stop
}

define internal void @wake(ptr %pool, i64 %thread) {
  %slot = getelementptr %Pool, ptr %pool, i64 0, i32 7, i64 %thread
  %state = atomicrmw xchg ptr %slot, i64 1 seq_cst
  %asleep = icmp eq i64 %state, 2
  br i1 %asleep, label %release, label %done
release:
  %lock.at = getelementptr %Slot, ptr %slot, i64 0, i32 1
  %lock = load ptr, ptr %lock.at
  call void @PyThread_release_lock(ptr %lock)
  br label %done
done:
  ret void
}

; Spin for a moment, since the next call is often near, and then sleep.
define internal void @wait(ptr %pool, i64 %thread, i64 %microseconds) {
entry:
  %slot = getelementptr %Pool, ptr %pool, i64 0, i32 7, i64 %thread
  br label %spin
spin:
  %turn = phi i64 [0, %entry], [%next, %spin]
  $PAUSE
  %next = add i64 %turn, 1
  %state = load atomic i64, ptr %slot monotonic, align 8
  %uncalled = icmp eq i64 %state, 0
  %patient = icmp ult i64 %next, 4096
  %again = and i1 %uncalled, %patient
  br i1 %again, label %spin, label %doze
doze:
  %exchange = cmpxchg ptr %slot, i64 0, i64 2 seq_cst seq_cst
  %asleep = extractvalue { i64, i1 } %exchange, 1
  br i1 %asleep, label %sleep, label %done
sleep:
  %lock.at = getelementptr %Slot, ptr %slot, i64 0, i32 1
  %lock = load ptr, ptr %lock.at
  %status = call i32 @PyThread_acquire_lock_timed(ptr %lock, i64 %microseconds, i32 0)
  %woken = icmp eq i32 %status, 1
  br i1 %woken, label %done, label %restless
restless:
  call i1 @poll(ptr %pool, i64 %thread)
  br label %sleep
done:
  atomicrmw xchg ptr %slot, i64 0 seq_cst
  ret void
}

; Announce that a chunk's partial results are stored, and wait for those of all earlier chunks.
; Naps give the processor to a thread that may be holding this one up.
define internal i1 @keep_order(ptr %pool, i64 %thread, i64 %chunk) {
entry:
  %launch.at = getelementptr %Pool, ptr %pool, i64 0, i32 6, i64 0
  %launch = load i64, ptr %launch.at
  %marks = getelementptr %Pool, ptr %pool, i64 0, i32 7, i64 $MAX_THREADS
  %own.at = getelementptr i64, ptr %marks, i64 %chunk
  store atomic i64 %launch, ptr %own.at release, align 8
  br label %look
look:
  %other = phi i64 [0, %entry], [%following, %seen], [%other, %spin], [%other, %nap]
  %tries = phi i64 [0, %entry], [%tries, %seen], [%next, %spin], [%next, %nap]
  %mark.at = getelementptr i64, ptr %marks, i64 %other
  %mark = load atomic i64, ptr %mark.at acquire, align 8
  %stored = icmp eq i64 %mark, %launch
  br i1 %stored, label %seen, label %spin
seen:
  %following = add i64 %other, 1
  %more = icmp ult i64 %following, %chunk
  br i1 %more, label %look, label %done
spin:
  $PAUSE
  %next = add i64 %tries, 1
  %patient = icmp ult i64 %next, 1024
  br i1 %patient, label %look, label %nap
nap:
  %lock.at = getelementptr %Pool, ptr %pool, i64 0, i32 7, i64 %thread, i32 1
  %lock = load ptr, ptr %lock.at
  $NAP
  %stop = call i1 @poll(ptr %pool, i64 %thread)
  br i1 %stop, label %done, label %look
done:
  %stopped = xor i1 %stored, true
  ret i1 %stopped
}

define internal void @work(ptr %slot) {
  %pool.at = getelementptr %Slot, ptr %slot, i64 0, i32 2
  %pool = load ptr, ptr %pool.at
  %thread = call i64 @field(ptr %slot, i64 3)
  %gate = getelementptr %Pool, ptr %pool, i64 0, i32 1
  br label %idle
idle:
  call void @wait(ptr %pool, i64 %thread, i64 -1)
  %before = atomicrmw add ptr %gate, i64 2 seq_cst
  %open = trunc i64 %before to i1
  br i1 %open, label %inside, label %leave
inside:
  %job.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %job = load ptr, ptr %job.at
  %threads = call i64 @field(ptr %job, i64 $THREADS)
  %wanted = icmp ult i64 %thread, %threads
  br i1 %wanted, label %claim, label %leave
claim:
  %worked.at = getelementptr %Slot, ptr %slot, i64 0, i32 4
  %chunks = call i64 @field(ptr %job, i64 $CHUNKS)
  %chunk = atomicrmw add ptr %pool, i64 1 monotonic
  %exists = icmp ult i64 %chunk, %chunks
  br i1 %exists, label %start, label %leave
start:
  store i64 1, ptr %worked.at
  call void @run(ptr %job, ptr %pool, i64 %thread, i64 %chunk)
  br label %leave
leave:
  %remaining = atomicrmw sub ptr %gate, i64 2 seq_cst
  %last = icmp eq i64 %remaining, 2
  br i1 %last, label %report, label %idle
report:
  call void @wake(ptr %pool, i64 0)
  br label %idle
}

; Prepare a slot, and start its thread unless it is the caller's. False if the system refuses.
define i32 @spawn(ptr %pool, i64 %thread) {
  %poll.at = getelementptr ptr, ptr %pool, i64 $POLL
  store ptr @poll, ptr %poll.at
  %order.at = getelementptr ptr, ptr %pool, i64 $KEEP_ORDER
  store ptr @keep_order, ptr %order.at
  %slot = getelementptr %Pool, ptr %pool, i64 0, i32 7, i64 %thread
  %lock = call ptr @PyThread_allocate_lock()
  call i32 @PyThread_acquire_lock_timed(ptr %lock, i64 0, i32 0)
  %lock.at = getelementptr %Slot, ptr %slot, i64 0, i32 1
  store ptr %lock, ptr %lock.at
  %pool.at = getelementptr %Slot, ptr %slot, i64 0, i32 2
  store ptr %pool, ptr %pool.at
  %thread.at = getelementptr %Slot, ptr %slot, i64 0, i32 3
  store i64 %thread, ptr %thread.at
  %caller = icmp eq i64 %thread, 0
  br i1 %caller, label %done, label %start
start:
  %identity = call i32 @PyThread_start_new_thread(ptr @work, ptr %slot)
  %started = icmp ne i32 %identity, -1
  %result = zext i1 %started to i32
  ret i32 %result
done:
  ret i32 1
}

define void @launch(ptr %pool, ptr %job) {
entry:
  %python = call ptr @PyEval_SaveThread()
  %python.at = getelementptr %Pool, ptr %pool, i64 0, i32 4
  store ptr %python, ptr %python.at
  %job.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  store ptr %job, ptr %job.at
  %cancelled.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  store i64 0, ptr %cancelled.at
  store i64 1, ptr %pool
  %launch.at = getelementptr %Pool, ptr %pool, i64 0, i32 6, i64 0
  %previous = load i64, ptr %launch.at
  %launch = add i64 %previous, 1
  store i64 %launch, ptr %launch.at
  %threads = call i64 @field(ptr %job, i64 $THREADS)
  %gate = getelementptr %Pool, ptr %pool, i64 0, i32 1
  atomicrmw or ptr %gate, i64 1 seq_cst
  br label %calling
calling:
  %worker = phi i64 [1, %entry], [%next, %call]
  %more = icmp ult i64 %worker, %threads
  br i1 %more, label %call, label %work
call:
  call void @wake(ptr %pool, i64 %worker)
  %next = add i64 %worker, 1
  br label %calling
work:
  call void @run(ptr %job, ptr %pool, i64 0, i64 0)
  %own.at = getelementptr %Pool, ptr %pool, i64 0, i32 7, i64 0, i32 4
  store i64 1, ptr %own.at
  atomicrmw and ptr %gate, i64 -2 seq_cst
  br label %joining
joining:
  %inside = load atomic i64, ptr %gate seq_cst, align 8
  %empty = icmp eq i64 %inside, 0
  br i1 %empty, label %merging, label %wait
wait:
  call void @wait(ptr %pool, i64 0, i64 50000)
  br label %joining
merging:
  %thread = phi i64 [0, %joining], [%following, %merged]
  %worked.at = getelementptr %Pool, ptr %pool, i64 0, i32 7, i64 %thread, i32 4
  %worked = load i64, ptr %worked.at
  store i64 0, ptr %worked.at
  %cancelled = load i64, ptr %cancelled.at
  %useful = icmp ugt i64 %worked, %cancelled
  br i1 %useful, label %merge, label %merged
merge:
  call void @run(ptr %job, ptr %pool, i64 %thread, i64 -1)
  br label %merged
merged:
  %following = add i64 %thread, 1
  %others = icmp ult i64 %following, %threads
  br i1 %others, label %merging, label %done
done:
  call void @PyEval_RestoreThread(ptr %python)
  ret void
}

declare i32 @clock()
declare i32 @SwitchToThread()
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare i32 @PyErr_CheckSignals()
declare ptr @PyObject_CallNoArgs(ptr)
declare void @Py_DecRef(ptr)
declare i32 @PyThread_start_new_thread(ptr, ptr)
declare ptr @PyThread_allocate_lock()
declare i32 @PyThread_acquire_lock_timed(ptr, i64, i32)
declare void @PyThread_release_lock(ptr)
declare void @llvm.x86.sse2.pause()
