; Written by `python -m functrace.kernels.backends.cpu.threads.translate` from sources 1f14682f1484ed3b.

define noalias noundef nonnull ptr @functrace_work(i64 %.1, i64 %.2) nounwind {
entry:
  %sunkaddr.i = inttoptr i64 %.1 to ptr
  %sunkaddr26.i = shl i64 %.2, 7
  %sunkaddr27.i = getelementptr i8, ptr %sunkaddr.i, i64 %sunkaddr26.i
  %sunkaddr28.i = getelementptr i8, ptr %sunkaddr27.i, i64 384
  %sunkaddr30.i = getelementptr i8, ptr %sunkaddr.i, i64 264
  %sunkaddr42.i = getelementptr i8, ptr %sunkaddr27.i, i64 448
  %sunkaddr48.i = getelementptr i8, ptr %sunkaddr.i, i64 272
  %sunkaddr52.i = getelementptr i8, ptr %sunkaddr27.i, i64 456
  %sunkaddr38.i = getelementptr i8, ptr %sunkaddr27.i, i64 464
  %.7.i.i = getelementptr i8, ptr %sunkaddr.i, i64 32
  %sunkaddr10.i = getelementptr i8, ptr %sunkaddr.i, i64 24
  %sunkaddr20.i = getelementptr i8, ptr %sunkaddr.i, i64 16
  %sunkaddr22.i = getelementptr i8, ptr %sunkaddr.i, i64 8
  %sunkaddr4.i = getelementptr i8, ptr %sunkaddr.i, i64 128
  br label %B66.i

B66.i:
  %idle.4.0.i = phi i64 [ 0, %entry ], [ %idle.4.0.i.be, %B66.i.backedge ]
  %.21.i = add nsw i64 %idle.4.0.i, 1
  br label %B46.endif.i.i

B94.i.i:
  tail call void asm sideeffect "pause", ""()
  %lsr.iv.next.i = add nsw i64 %lsr.iv.i, -1
  %.97.i.i = icmp samesign ugt i64 %lsr.iv.i, 3
  br i1 %.97.i.i, label %B46.endif.i.i, label %B232.i

B46.endif.i.i:
  %lsr.iv.i = phi i64 [ %lsr.iv.next.i, %B94.i.i ], [ 66, %B66.i ]
  %.8.i.i.i = load atomic i64, ptr %sunkaddr28.i seq_cst, align 8
  %.163.i.i = icmp sgt i64 %.8.i.i.i, 0
  br i1 %.163.i.i, label %B138.endif.i, label %B94.i.i

B232.i:
  %.8.i5.i.i = load atomic i64, ptr %sunkaddr30.i seq_cst, align 8
  %.218.i.i = inttoptr i64 %.8.i5.i.i to ptr
  %.219.i.i = tail call i64 %.218.i.i(i64 0, i64 0, i64 0)
  %.133.i = icmp sgt i64 %idle.4.0.i, 199
  br i1 %.133.i, label %B254.endif.i, label %B66.i.backedge

B386.i:
  %.180.i = atomicrmw xchg ptr %sunkaddr42.i, i64 0 seq_cst, align 8
  %.181.i = icmp eq i64 %.180.i, 0
  br i1 %.181.i, label %B456.endif.endif.i, label %B66.i.backedge

B138.endif.i:
  %.8.i.i = load atomic i64, ptr %sunkaddr38.i seq_cst, align 8
  %.8.i.i1 = load atomic i64, ptr %.7.i.i seq_cst, align 8
  %.121156.not.i = icmp slt i64 %.8.i.i1, 1
  br i1 %.121156.not.i, label %B66.i.backedge, label %B86.endif.i

B66.i.backedge:
  %idle.4.0.i.be = phi i64 [ 0, %B386.i ], [ %.21.i, %B232.i ], [ 0, %B456.endif.endif.i ], [ 0, %B138.endif.i ], [ 0, %B912.i ]
  br label %B66.i

B280.i:
  %finished.2.1.i = phi i64 [ %finished.3.2.i, %B810.endif.i ], [ 0, %B280.preheader.i ]
  %.285.i = atomicrmw add ptr %.7.i58.i, i64 -1 seq_cst, align 8
  %.290.i = icmp sgt i64 %.285.i, 0
  br i1 %.290.i, label %B328.endif.endif.i, label %B810.endif.i

B800.i:
  %.601.i = add nsw i64 %finished.2.1.i, 1
  br label %B810.endif.i

B852.i:
  %.658.not.i = icmp eq i64 %finished.3.2.i, 0
  br i1 %.658.not.i, label %B912.i, label %B856.i

B856.i:
  %.664.i = atomicrmw add ptr %sunkaddr4.i, i64 %finished.3.2.i seq_cst, align 8
  br label %B912.i

B912.i:
  %exitcond.not.i = icmp eq i64 %.134.i, %.8.i.i1
  br i1 %exitcond.not.i, label %B66.i.backedge, label %B86.endif.i

B86.endif.i:
  %.64.0.i = phi i64 [ %.134.i, %B912.i ], [ 0, %B138.endif.i ]
  %.134.i = add nuw nsw i64 %.64.0.i, 1
  %.160.i = add nsw i64 %.64.0.i, %.2
  %.8.i45.i = load atomic i64, ptr %.7.i.i seq_cst, align 8
  %.189.i = icmp eq i64 %.8.i45.i, 0
  br i1 %.189.i, label %B86.endif.endif.endif.i, label %B86.endif.else.i

B86.endif.else.i:
  %.200.i = icmp ne i64 %.160.i, -9223372036854775808
  %.201.i = icmp ne i64 %.8.i45.i, -1
  %.202.not.i = or i1 %.200.i, %.201.i
  br i1 %.202.not.i, label %B86.endif.else.if.i, label %B86.endif.endif.endif.i

B86.endif.else.if.i:
  %0 = or i64 %.160.i, %.8.i45.i
  %1 = icmp ult i64 %0, 4294967296
  br i1 %1, label %2, label %7

2:
  %3 = trunc nuw i64 %.8.i45.i to i32
  %4 = trunc nuw i64 %.160.i to i32
  %5 = urem i32 %4, %3
  %6 = zext i32 %5 to i64
  br label %9

7:
  %8 = srem i64 %.160.i, %.8.i45.i
  br label %9

9:
  %10 = phi i64 [ %6, %2 ], [ %8, %7 ]
  %.207.i = xor i64 %10, %.8.i45.i
  %.208.i = icmp slt i64 %.207.i, 0
  %.209.i = icmp ne i64 %10, 0
  %.210.i = and i1 %.209.i, %.208.i
  %.217.i = select i1 %.210.i, i64 %.8.i45.i, i64 0
  %spec.select.i = add i64 %.217.i, %10
  br label %B86.endif.endif.endif.i

B86.endif.endif.endif.i:
  %rem.0.i = phi i64 [ 0, %B86.endif.i ], [ 0, %B86.endif.else.i ], [ %spec.select.i, %9 ]
  %.idx.i = shl i64 %rem.0.i, 7
  %11 = getelementptr i8, ptr %sunkaddr.i, i64 %.idx.i
  %.7.i58.i = getelementptr i8, ptr %11, i64 384
  %.8.i59.i = load atomic i64, ptr %.7.i58.i seq_cst, align 8
  %.270.i = icmp sgt i64 %.8.i59.i, 0
  br i1 %.270.i, label %B280.preheader.i, label %B912.i

B280.preheader.i:
  %.295.i = shl i64 %rem.0.i, 3
  %.296.i = add i64 %.295.i, 8
  br label %B280.i

B328.endif.endif.i:
  %.8.i48.i = load atomic i64, ptr %.7.i.i seq_cst, align 8
  %.8.i62.i = load atomic i64, ptr %sunkaddr10.i seq_cst, align 8
  %.357.i = icmp eq i64 %.8.i48.i, 0
  br i1 %.357.i, label %B328.endif.endif.endif.endif.endif.endif.thread.i, label %B328.endif.endif.endif.endif.endif.endif.i

B328.endif.endif.endif.endif.endif.endif.thread.i:
  %.8.i6573.i = load atomic i64, ptr %sunkaddr10.i seq_cst, align 8
  %.8.i6878.i = load atomic i64, ptr %sunkaddr20.i seq_cst, align 8
  br label %B800.i

B328.endif.endif.endif.endif.endif.endif.i:
  %.327.i = shl nsw i64 %.8.i48.i, 3
  %.298.i = sub i64 %.296.i, %.285.i
  %.354.i = mul nsw i64 %.8.i62.i, %.298.i
  %12 = or i64 %.354.i, %.327.i
  %13 = icmp ult i64 %12, 4294967296
  br i1 %13, label %14, label %21

14:
  %15 = trunc nuw i64 %.327.i to i32
  %16 = trunc nuw i64 %.354.i to i32
  %17 = udiv i32 %16, %15
  %18 = urem i32 %16, %15
  %19 = zext i32 %17 to i64
  %20 = zext i32 %18 to i64
  br label %24

21:
  %22 = sdiv i64 %.354.i, %.327.i
  %23 = srem i64 %.354.i, %.327.i
  br label %24

24:
  %25 = phi i64 [ %19, %14 ], [ %22, %21 ]
  %26 = phi i64 [ %20, %14 ], [ %23, %21 ]
  %.375.i = xor i64 %26, %.327.i
  %.376.i = icmp slt i64 %.375.i, 0
  %.377.i = icmp ne i64 %26, 0
  %.378.i = and i1 %.377.i, %.376.i
  %.383.i = sext i1 %.378.i to i64
  %spec.select113.i = add i64 %25, %.383.i
  %.8.i65.i = load atomic i64, ptr %sunkaddr10.i seq_cst, align 8
  %.421.i = add nsw i64 %.298.i, 1
  %.422.i = mul nsw i64 %.8.i65.i, %.421.i
  %27 = or i64 %.422.i, %.327.i
  %28 = icmp ult i64 %27, 4294967296
  br i1 %28, label %29, label %36

29:
  %30 = trunc nuw i64 %.327.i to i32
  %31 = trunc nuw i64 %.422.i to i32
  %32 = udiv i32 %31, %30
  %33 = urem i32 %31, %30
  %34 = zext i32 %32 to i64
  %35 = zext i32 %33 to i64
  br label %39

36:
  %37 = sdiv i64 %.422.i, %.327.i
  %38 = srem i64 %.422.i, %.327.i
  br label %39

39:
  %40 = phi i64 [ %34, %29 ], [ %37, %36 ]
  %41 = phi i64 [ %35, %29 ], [ %38, %36 ]
  %.443.i = xor i64 %41, %.327.i
  %.444.i = icmp slt i64 %.443.i, 0
  %.445.i = icmp ne i64 %41, 0
  %.446.i = and i1 %.445.i, %.444.i
  %.451.i = sext i1 %.446.i to i64
  %spec.select114.i = add i64 %40, %.451.i
  %.8.i68.i = load atomic i64, ptr %sunkaddr20.i seq_cst, align 8
  %.500.i = icmp slt i64 %spec.select113.i, %spec.select114.i
  br i1 %.500.i, label %B626.endif.endif.i, label %B800.i

B626.endif.endif.i:
  %.6.i49.i = inttoptr i64 %.8.i68.i to ptr
  %.8.i50.i = load atomic i64, ptr %.6.i49.i seq_cst, align 8
  %.6.i69.i = inttoptr i64 %.8.i50.i to ptr
  %.8.i71.i = load atomic i64, ptr %.6.i69.i seq_cst, align 8
  %.553.i = icmp eq i64 %.8.i71.i, 0
  br i1 %.553.i, label %B714.endif.i, label %B800.i

B714.endif.i:
  %.8.i53.i = load atomic i64, ptr %sunkaddr22.i seq_cst, align 8
  %.585.i = inttoptr i64 %.8.i53.i to ptr
  %.586.i = tail call i64 %.585.i(i64 %.8.i68.i, i64 %spec.select113.i, i64 %spec.select114.i, i64 %.8.i.i)
  br label %B800.i

B810.endif.i:
  %finished.3.2.i = phi i64 [ %.601.i, %B800.i ], [ %finished.2.1.i, %B280.i ]
  %.8.i56.i = load atomic i64, ptr %.7.i58.i seq_cst, align 8
  %.644.i = icmp sgt i64 %.8.i56.i, 0
  br i1 %.644.i, label %B280.i, label %B852.i

B254.endif.i:
  %.144.i = atomicrmw xchg ptr %sunkaddr42.i, i64 1 seq_cst, align 8
  %.8.i17.i = load atomic i64, ptr %sunkaddr28.i seq_cst, align 8
  %.173.i = icmp slt i64 %.8.i17.i, 1
  br i1 %.173.i, label %B456.endif.endif.i, label %B386.i

B456.endif.endif.i:
  %.8.i20.i = load atomic i64, ptr %sunkaddr48.i seq_cst, align 8
  %.8.i23.i = load atomic i64, ptr %sunkaddr52.i seq_cst, align 8
  %.237.i = inttoptr i64 %.8.i20.i to ptr
  %.238.i = tail call i64 %.237.i(i64 %.8.i23.i, i64 1, i64 0)
  br label %B66.i.backedge
}

define i64 @functrace_run_tasks(i64 %.1, i64 %.2, i64 %.3, i64 %.4, i64 %.5) nounwind {
entry:
  %.6.i.i = inttoptr i64 %.1 to ptr
  %.7.i.i = getelementptr i8, ptr %.6.i.i, i64 328
  %.8.i.i1 = load atomic i64, ptr %.7.i.i seq_cst, align 8
  %.141103.not.i = icmp slt i64 %.8.i.i1, 1
  br i1 %.141103.not.i, label %B286.endif.thread.i, label %B96.endif.endif.preheader.i

B96.endif.endif.preheader.i:
  %xtraiter.i = and i64 %.8.i.i1, 3
  %0 = icmp samesign ult i64 %.8.i.i1, 4
  br i1 %0, label %B96.endif.endif.epil.preheader.i, label %B96.endif.endif.preheader.new.i

B96.endif.endif.preheader.new.i:
  %1 = and i64 %.8.i.i1, 9223372036854775804
  %sunkaddr22.i = getelementptr i8, ptr %.6.i.i, i64 320
  %sunkaddr24.i = getelementptr i8, ptr %.6.i.i, i64 336
  br label %B96.endif.endif.i

B286.endif.thread.i:
  %.7.i1526.i = getelementptr i8, ptr %.6.i.i, i64 256
  %.8.i1627.i = load atomic i64, ptr %.7.i1526.i seq_cst, align 8
  br label %_ZN9functrace7kernels8backends3cpu7threads6source17threads_with_loanB2v7B58c8tJTIeFIjxB2IKSgI4CrvQCk0Z4yRYcWsBAQ4s_2fqErM2IZJFEEM0wQAEx.exit

B278.i:
  %"$phi278.2.2.1.i" = phi i64 [ %8, %B220.endif.i ], [ 0, %B96.endif.endif.i ]
  %.311.i = add nuw nsw i64 %"$phi278.2.2.1.i", %earlier.2.0108.i
  %.8.i10.1.i = load atomic i64, ptr %sunkaddr22.i seq_cst, align 8
  %.6.i17.1.i = inttoptr i64 %.8.i10.1.i to ptr
  %scevgep7.i = getelementptr i8, ptr %.6.i17.1.i, i64 8
  %scevgep8.i = getelementptr i8, ptr %scevgep7.i, i64 %7
  %.8.i19.1.i = load atomic i64, ptr %scevgep8.i seq_cst, align 8
  %.235.1.i = add nsw i64 %.235.i, %.8.i19.1.i
  %.241.1.i = icmp eq i64 %.8.i19.1.i, 0
  %.244.1.i = zext i1 %.241.1.i to i64
  %.245.1.i = add nuw nsw i64 %.245.i, %.244.1.i
  br i1 %.241.1.i, label %B220.endif.1.i, label %B278.1.i

B220.endif.1.i:
  %.8.i13.1.i = load atomic i64, ptr %sunkaddr24.i seq_cst, align 8
  %.289.1.i = icmp slt i64 %6, %.8.i13.1.i
  %2 = zext i1 %.289.1.i to i64
  br label %B278.1.i

B278.1.i:
  %"$phi278.2.2.1.1.i" = phi i64 [ %2, %B220.endif.1.i ], [ 0, %B278.i ]
  %.311.1.i = add nuw nsw i64 %.311.i, %"$phi278.2.2.1.1.i"
  %.8.i10.2.i = load atomic i64, ptr %sunkaddr22.i seq_cst, align 8
  %.6.i17.2.i = inttoptr i64 %.8.i10.2.i to ptr
  %scevgep5.i = getelementptr i8, ptr %.6.i17.2.i, i64 16
  %scevgep6.i = getelementptr i8, ptr %scevgep5.i, i64 %7
  %.8.i19.2.i = load atomic i64, ptr %scevgep6.i seq_cst, align 8
  %.235.2.i = add nsw i64 %.235.1.i, %.8.i19.2.i
  %.241.2.i = icmp eq i64 %.8.i19.2.i, 0
  %.244.2.i = zext i1 %.241.2.i to i64
  %.245.2.i = add nuw nsw i64 %.245.1.i, %.244.2.i
  br i1 %.241.2.i, label %B220.endif.2.i, label %B278.2.i

B220.endif.2.i:
  %.8.i13.2.i = load atomic i64, ptr %sunkaddr24.i seq_cst, align 8
  %.289.2.i = icmp sle i64 %5, %.8.i13.2.i
  %3 = zext i1 %.289.2.i to i64
  br label %B278.2.i

B278.2.i:
  %"$phi278.2.2.1.2.i" = phi i64 [ %3, %B220.endif.2.i ], [ 0, %B278.1.i ]
  %.311.2.i = add nuw nsw i64 %.311.1.i, %"$phi278.2.2.1.2.i"
  %.8.i10.3.i = load atomic i64, ptr %sunkaddr22.i seq_cst, align 8
  %.6.i17.3.i = inttoptr i64 %.8.i10.3.i to ptr
  %scevgep3.i = getelementptr i8, ptr %.6.i17.3.i, i64 24
  %scevgep4.i = getelementptr i8, ptr %scevgep3.i, i64 %7
  %.8.i19.3.i = load atomic i64, ptr %scevgep4.i seq_cst, align 8
  %.235.3.i = add nsw i64 %.235.2.i, %.8.i19.3.i
  %.241.3.i = icmp eq i64 %.8.i19.3.i, 0
  %.244.3.i = zext i1 %.241.3.i to i64
  %.245.3.i = add nuw nsw i64 %.245.2.i, %.244.3.i
  br i1 %.241.3.i, label %B220.endif.3.i, label %B278.3.i

B220.endif.3.i:
  %.8.i13.3.i = load atomic i64, ptr %sunkaddr24.i seq_cst, align 8
  %.289.3.i = icmp slt i64 %5, %.8.i13.3.i
  %4 = zext i1 %.289.3.i to i64
  br label %B278.3.i

B278.3.i:
  %"$phi278.2.2.1.3.i" = phi i64 [ %4, %B220.endif.3.i ], [ 0, %B278.2.i ]
  %.311.3.i = add nuw nsw i64 %.311.2.i, %"$phi278.2.2.1.3.i"
  %lsr.iv.next2.i = add nuw nsw i64 %lsr.iv1.i, 4
  %niter.ncmp.3.i = icmp eq i64 %1, %lsr.iv.next2.i
  br i1 %niter.ncmp.3.i, label %B286.endif.unr-lcssa.i, label %B96.endif.endif.i

B96.endif.endif.i:
  %lsr.iv1.i = phi i64 [ %lsr.iv.next2.i, %B278.3.i ], [ 0, %B96.endif.endif.preheader.new.i ]
  %earlier.2.0108.i = phi i64 [ %.311.3.i, %B278.3.i ], [ 0, %B96.endif.endif.preheader.new.i ]
  %borrowers.2.0107.i = phi i64 [ %.245.3.i, %B278.3.i ], [ 0, %B96.endif.endif.preheader.new.i ]
  %lent.2.0106.i = phi i64 [ %.235.3.i, %B278.3.i ], [ 0, %B96.endif.endif.preheader.new.i ]
  %5 = or disjoint i64 %lsr.iv1.i, 3
  %6 = or disjoint i64 %lsr.iv1.i, 1
  %.8.i10.i = load atomic i64, ptr %sunkaddr22.i seq_cst, align 8
  %.6.i17.i = inttoptr i64 %.8.i10.i to ptr
  %7 = shl i64 %lsr.iv1.i, 3
  %scevgep9.i = getelementptr i8, ptr %.6.i17.i, i64 %7
  %.8.i19.i2 = load atomic i64, ptr %scevgep9.i seq_cst, align 8
  %.235.i = add nsw i64 %.8.i19.i2, %lent.2.0106.i
  %.241.i = icmp eq i64 %.8.i19.i2, 0
  %.244.i = zext i1 %.241.i to i64
  %.245.i = add nuw nsw i64 %borrowers.2.0107.i, %.244.i
  br i1 %.241.i, label %B220.endif.i, label %B278.i

B220.endif.i:
  %.8.i13.i10 = load atomic i64, ptr %sunkaddr24.i seq_cst, align 8
  %.289.i = icmp slt i64 %lsr.iv1.i, %.8.i13.i10
  %8 = zext i1 %.289.i to i64
  br label %B278.i

B286.endif.unr-lcssa.i:
  %lcmp.mod.not.i = icmp eq i64 %xtraiter.i, 0
  br i1 %lcmp.mod.not.i, label %B286.endif.i, label %B96.endif.endif.epil.preheader.i

B96.endif.endif.epil.preheader.i:
  %earlier.2.0108.epil.init.i = phi i64 [ 0, %B96.endif.endif.preheader.i ], [ %.311.3.i, %B286.endif.unr-lcssa.i ]
  %borrowers.2.0107.epil.init.i = phi i64 [ 0, %B96.endif.endif.preheader.i ], [ %.245.3.i, %B286.endif.unr-lcssa.i ]
  %lent.2.0106.epil.init.i = phi i64 [ 0, %B96.endif.endif.preheader.i ], [ %.235.3.i, %B286.endif.unr-lcssa.i ]
  %.147100104.epil.init.i = phi i64 [ 0, %B96.endif.endif.preheader.i ], [ %1, %B286.endif.unr-lcssa.i ]
  %sunkaddr26.i = getelementptr i8, ptr %.6.i.i, i64 320
  %sunkaddr28.i = getelementptr i8, ptr %.6.i.i, i64 336
  br label %B96.endif.endif.epil.i

B96.endif.endif.epil.i:
  %lsr.iv.i3 = phi i64 [ %lsr.iv.next.i5, %B278.epil.i ], [ %xtraiter.i, %B96.endif.endif.epil.preheader.i ]
  %earlier.2.0108.epil.i = phi i64 [ %.311.epil.i, %B278.epil.i ], [ %earlier.2.0108.epil.init.i, %B96.endif.endif.epil.preheader.i ]
  %borrowers.2.0107.epil.i = phi i64 [ %.245.epil.i, %B278.epil.i ], [ %borrowers.2.0107.epil.init.i, %B96.endif.endif.epil.preheader.i ]
  %lent.2.0106.epil.i = phi i64 [ %.235.epil.i, %B278.epil.i ], [ %lent.2.0106.epil.init.i, %B96.endif.endif.epil.preheader.i ]
  %.147100104.epil.i = phi i64 [ %.154.epil.i, %B278.epil.i ], [ %.147100104.epil.init.i, %B96.endif.endif.epil.preheader.i ]
  %.8.i10.epil.i = load atomic i64, ptr %sunkaddr26.i seq_cst, align 8
  %.6.i17.epil.i = inttoptr i64 %.8.i10.epil.i to ptr
  %9 = shl i64 %.147100104.epil.i, 3
  %scevgep.i4 = getelementptr i8, ptr %.6.i17.epil.i, i64 %9
  %.8.i19.epil.i = load atomic i64, ptr %scevgep.i4 seq_cst, align 8
  %.235.epil.i = add nsw i64 %.8.i19.epil.i, %lent.2.0106.epil.i
  %.241.epil.i = icmp eq i64 %.8.i19.epil.i, 0
  %.244.epil.i = zext i1 %.241.epil.i to i64
  %.245.epil.i = add nuw nsw i64 %borrowers.2.0107.epil.i, %.244.epil.i
  br i1 %.241.epil.i, label %B220.endif.epil.i, label %B278.epil.i

B220.endif.epil.i:
  %.8.i13.epil.i = load atomic i64, ptr %sunkaddr28.i seq_cst, align 8
  %.289.epil.i = icmp slt i64 %.147100104.epil.i, %.8.i13.epil.i
  %10 = zext i1 %.289.epil.i to i64
  br label %B278.epil.i

B278.epil.i:
  %"$phi278.2.2.1.epil.i" = phi i64 [ %10, %B220.endif.epil.i ], [ 0, %B96.endif.endif.epil.i ]
  %.311.epil.i = add nuw nsw i64 %"$phi278.2.2.1.epil.i", %earlier.2.0108.epil.i
  %lsr.iv.next.i5 = add nsw i64 %lsr.iv.i3, -1
  %.154.epil.i = add nuw nsw i64 %.147100104.epil.i, 1
  %epil.iter.cmp.not.i = icmp eq i64 %lsr.iv.next.i5, 0
  br i1 %epil.iter.cmp.not.i, label %B286.endif.i, label %B96.endif.endif.epil.i

B286.endif.i:
  %.311.lcssa.i = phi i64 [ %.311.3.i, %B286.endif.unr-lcssa.i ], [ %.311.epil.i, %B278.epil.i ]
  %.235.lcssa.i = phi i64 [ %.235.3.i, %B286.endif.unr-lcssa.i ], [ %.235.epil.i, %B278.epil.i ]
  %.245.lcssa.i = phi i64 [ %.245.3.i, %B286.endif.unr-lcssa.i ], [ %.245.epil.i, %B278.epil.i ]
  %.7.i15.i6 = getelementptr i8, ptr %.6.i.i, i64 256
  %.8.i16.i7 = load atomic i64, ptr %.7.i15.i6 seq_cst, align 8
  %.353.i = icmp eq i64 %.235.lcssa.i, 0
  %.356.i = icmp eq i64 %.245.lcssa.i, 0
  %or.cond.i = select i1 %.353.i, i1 true, i1 %.356.i
  br i1 %or.cond.i, label %_ZN9functrace7kernels8backends3cpu7threads6source17threads_with_loanB2v7B58c8tJTIeFIjxB2IKSgI4CrvQCk0Z4yRYcWsBAQ4s_2fqErM2IZJFEEM0wQAEx.exit, label %B366.endif.endif.endif.i

B366.endif.endif.endif.i:
  %.7.i21.i = getelementptr i8, ptr %.6.i.i, i64 344
  %.8.i22.i = load atomic i64, ptr %.7.i21.i seq_cst, align 8
  %.373.i = add nsw i64 %.235.lcssa.i, %.311.lcssa.i
  %11 = or i64 %.373.i, %.245.lcssa.i
  %12 = icmp ult i64 %11, 4294967296
  br i1 %12, label %13, label %18

13:
  %14 = trunc nuw i64 %.245.lcssa.i to i32
  %15 = trunc nuw i64 %.373.i to i32
  %16 = udiv i32 %15, %14
  %17 = zext i32 %16 to i64
  br label %22

18:
  %19 = srem i64 %.373.i, %.245.lcssa.i
  %20 = sdiv i64 %.373.i, %.245.lcssa.i
  %21 = ashr i64 %19, 63
  br label %22

22:
  %23 = phi i64 [ %17, %13 ], [ %20, %18 ]
  %.398.lobit.i = phi i64 [ 0, %13 ], [ %21, %18 ]
  %.386.1.i = add i64 %23, %.8.i16.i7
  %.422.i = add i64 %.386.1.i, %.398.lobit.i
  %.13.i.i8 = tail call i64 @llvm.smin.i64(i64 %.8.i22.i, i64 %.422.i)
  br label %_ZN9functrace7kernels8backends3cpu7threads6source17threads_with_loanB2v7B58c8tJTIeFIjxB2IKSgI4CrvQCk0Z4yRYcWsBAQ4s_2fqErM2IZJFEEM0wQAEx.exit

_ZN9functrace7kernels8backends3cpu7threads6source17threads_with_loanB2v7B58c8tJTIeFIjxB2IKSgI4CrvQCk0Z4yRYcWsBAQ4s_2fqErM2IZJFEEM0wQAEx.exit:
  %storemerge.i9 = phi i64 [ %.13.i.i8, %22 ], [ %.8.i1627.i, %B286.endif.thread.i ], [ %.8.i16.i7, %B286.endif.i ]
  %.13.i.i = tail call i64 @llvm.smin.i64(i64 %.5, i64 %storemerge.i9)
  %.6.i12.i = inttoptr i64 %.3 to ptr
  %.8.i13.i = load atomic i64, ptr %.6.i12.i seq_cst, align 8
  %.6.i14.i = inttoptr i64 %.8.i13.i to ptr
  %.7.i15.i = getelementptr i8, ptr %.6.i14.i, i64 80
  %.8.i16.i = load atomic i64, ptr %.7.i15.i seq_cst, align 8
  %.131.i = icmp eq i64 %.13.i.i, 1
  br i1 %.131.i, label %B218.i, label %B154.i

B154.i:
  %.136.i = atomicrmw xchg ptr %.6.i.i, i64 1 seq_cst, align 8
  %.137.not.i = icmp eq i64 %.136.i, 0
  br i1 %.137.not.i, label %B256.endif.i, label %B218.i

B218.i:
  %.147.i = inttoptr i64 %.2 to ptr
  %.148.i = tail call i64 %.147.i(i64 %.3, i64 0, i64 %.4, i64 %.8.i16.i)
  br label %_ZN9functrace7kernels8backends3cpu7threads6source9run_tasksB2v6B56c8tJTIeFIjxB2IKSgI4CrvQCk0Z4yRYcWsBAg6cJqBrMeIZJFEGM0QQAExxxxx.exit

B764.i:
  %.351.i = atomicrmw xchg ptr %scevgep55.i, i64 0 seq_cst, align 8
  %.352.not.i = icmp eq i64 %.351.i, 0
  br i1 %.352.not.i, label %B972.i, label %B834.endif.endif.i

B972.i:
  %scevgep53.i = getelementptr i8, ptr %lsr.iv52.i, i64 128
  %lsr.iv.next57.i = add nsw i64 %lsr.iv56.i, -1
  %exitcond.not.i = icmp eq i64 %lsr.iv.next57.i, 0
  br i1 %exitcond.not.i, label %B974.i, label %B568.endif.i

B974.i:
  %.8.i.i13 = load atomic i64, ptr %.181.i seq_cst, align 8
  %.121156.not.i = icmp slt i64 %.8.i.i13, 1
  br i1 %.121156.not.i, label %_ZN9functrace7kernels8backends3cpu7threads6source11take_sharesB3v10B58c8tJTIeFIjxB2IKSgI4CrvQCk0Z4yRYcWsBAQ4s_2fqErM2IZJFEEM0wQAEx23Literal_5bint_5d_280_29x.exit, label %B86.endif.i

B280.i:
  %finished.2.1.i = phi i64 [ %finished.3.2.i, %B810.endif.i ], [ 0, %B280.preheader.i ]
  %.285.i = atomicrmw add ptr %.7.i58.i, i64 -1 seq_cst, align 8
  %.290.i = icmp sgt i64 %.285.i, 0
  br i1 %.290.i, label %B328.endif.endif.i, label %B810.endif.i

B800.i:
  %.601.i = add nsw i64 %finished.2.1.i, 1
  br label %B810.endif.i

B852.i:
  %.658.not.i = icmp eq i64 %finished.3.2.i, 0
  br i1 %.658.not.i, label %B912.i, label %B856.i

B856.i:
  %.664.i = atomicrmw add ptr %.185.i, i64 %finished.3.2.i seq_cst, align 8
  br label %B912.i

B912.i:
  %exitcond.not.i15 = icmp eq i64 %.134.i14, %.8.i.i13
  br i1 %exitcond.not.i15, label %_ZN9functrace7kernels8backends3cpu7threads6source11take_sharesB3v10B58c8tJTIeFIjxB2IKSgI4CrvQCk0Z4yRYcWsBAQ4s_2fqErM2IZJFEEM0wQAEx23Literal_5bint_5d_280_29x.exit, label %B86.endif.i

B86.endif.i:
  %.64.0.i = phi i64 [ %.134.i14, %B912.i ], [ 0, %B974.i ]
  %.134.i14 = add nuw nsw i64 %.64.0.i, 1
  %.8.i45.i = load atomic i64, ptr %.181.i seq_cst, align 8
  %.189.i = icmp eq i64 %.8.i45.i, 0
  br i1 %.189.i, label %B86.endif.endif.endif.i, label %B86.endif.else.if.i

B86.endif.else.if.i:
  %24 = or i64 %.8.i45.i, %.64.0.i
  %25 = icmp ult i64 %24, 4294967296
  br i1 %25, label %26, label %31

26:
  %27 = trunc nuw i64 %.8.i45.i to i32
  %28 = trunc nuw i64 %.64.0.i to i32
  %29 = urem i32 %28, %27
  %30 = zext i32 %29 to i64
  br label %33

31:
  %32 = srem i64 %.64.0.i, %.8.i45.i
  br label %33

33:
  %34 = phi i64 [ %30, %26 ], [ %32, %31 ]
  %.209.not.i = icmp eq i64 %34, 0
  %35 = tail call i64 @llvm.smin.i64(i64 %.8.i45.i, i64 0)
  %.217.i = select i1 %.209.not.i, i64 0, i64 %35
  %spec.select.i = add nsw i64 %.217.i, %34
  br label %B86.endif.endif.endif.i

B86.endif.endif.endif.i:
  %rem.0.i = phi i64 [ 0, %B86.endif.i ], [ %spec.select.i, %33 ]
  %.idx.i = shl i64 %rem.0.i, 7
  %36 = getelementptr i8, ptr %.6.i.i, i64 %.idx.i
  %.7.i58.i = getelementptr i8, ptr %36, i64 384
  %.8.i59.i = load atomic i64, ptr %.7.i58.i seq_cst, align 8
  %.270.i = icmp sgt i64 %.8.i59.i, 0
  br i1 %.270.i, label %B280.preheader.i, label %B912.i

B280.preheader.i:
  %.295.i = shl i64 %rem.0.i, 3
  %.296.i = add i64 %.295.i, 8
  br label %B280.i

B328.endif.endif.i:
  %.8.i48.i = load atomic i64, ptr %.181.i seq_cst, align 8
  %.8.i62.i = load atomic i64, ptr %.174.i seq_cst, align 8
  %.357.i = icmp eq i64 %.8.i48.i, 0
  br i1 %.357.i, label %B328.endif.endif.endif.endif.endif.endif.thread.i, label %B328.endif.endif.endif.endif.endif.endif.i

B328.endif.endif.endif.endif.endif.endif.thread.i:
  %.8.i6573.i = load atomic i64, ptr %.174.i seq_cst, align 8
  %.8.i6878.i = load atomic i64, ptr %.169.i seq_cst, align 8
  br label %B800.i

B328.endif.endif.endif.endif.endif.endif.i:
  %.327.i = shl nsw i64 %.8.i48.i, 3
  %.298.i = sub i64 %.296.i, %.285.i
  %.354.i = mul nsw i64 %.8.i62.i, %.298.i
  %37 = or i64 %.354.i, %.327.i
  %38 = icmp ult i64 %37, 4294967296
  br i1 %38, label %39, label %46

39:
  %40 = trunc nuw i64 %.327.i to i32
  %41 = trunc nuw i64 %.354.i to i32
  %42 = udiv i32 %41, %40
  %43 = urem i32 %41, %40
  %44 = zext i32 %42 to i64
  %45 = zext i32 %43 to i64
  br label %49

46:
  %47 = sdiv i64 %.354.i, %.327.i
  %48 = srem i64 %.354.i, %.327.i
  br label %49

49:
  %50 = phi i64 [ %44, %39 ], [ %47, %46 ]
  %51 = phi i64 [ %45, %39 ], [ %48, %46 ]
  %.375.i = xor i64 %51, %.327.i
  %.376.i = icmp slt i64 %.375.i, 0
  %.377.i = icmp ne i64 %51, 0
  %.378.i = and i1 %.377.i, %.376.i
  %.383.i = sext i1 %.378.i to i64
  %spec.select113.i = add i64 %50, %.383.i
  %.8.i65.i = load atomic i64, ptr %.174.i seq_cst, align 8
  %.421.i = add nsw i64 %.298.i, 1
  %.422.i16 = mul nsw i64 %.8.i65.i, %.421.i
  %52 = or i64 %.422.i16, %.327.i
  %53 = icmp ult i64 %52, 4294967296
  br i1 %53, label %54, label %61

54:
  %55 = trunc nuw i64 %.327.i to i32
  %56 = trunc nuw i64 %.422.i16 to i32
  %57 = udiv i32 %56, %55
  %58 = urem i32 %56, %55
  %59 = zext i32 %57 to i64
  %60 = zext i32 %58 to i64
  br label %64

61:
  %62 = sdiv i64 %.422.i16, %.327.i
  %63 = srem i64 %.422.i16, %.327.i
  br label %64

64:
  %65 = phi i64 [ %59, %54 ], [ %62, %61 ]
  %66 = phi i64 [ %60, %54 ], [ %63, %61 ]
  %.443.i = xor i64 %66, %.327.i
  %.444.i = icmp slt i64 %.443.i, 0
  %.445.i = icmp ne i64 %66, 0
  %.446.i = and i1 %.445.i, %.444.i
  %.451.i = sext i1 %.446.i to i64
  %spec.select114.i = add i64 %65, %.451.i
  %.8.i68.i = load atomic i64, ptr %.169.i seq_cst, align 8
  %.500.i = icmp slt i64 %spec.select113.i, %spec.select114.i
  br i1 %.500.i, label %B626.endif.endif.i, label %B800.i

B626.endif.endif.i:
  %.6.i49.i = inttoptr i64 %.8.i68.i to ptr
  %.8.i50.i = load atomic i64, ptr %.6.i49.i seq_cst, align 8
  %.6.i69.i = inttoptr i64 %.8.i50.i to ptr
  %.8.i71.i = load atomic i64, ptr %.6.i69.i seq_cst, align 8
  %.553.i = icmp eq i64 %.8.i71.i, 0
  br i1 %.553.i, label %B714.endif.i, label %B800.i

B714.endif.i:
  %.8.i53.i = load atomic i64, ptr %.162.i seq_cst, align 8
  %.585.i = inttoptr i64 %.8.i53.i to ptr
  %.586.i = tail call i64 %.585.i(i64 %.8.i68.i, i64 %spec.select113.i, i64 %spec.select114.i, i64 %.8.i16.i)
  br label %B800.i

B810.endif.i:
  %finished.3.2.i = phi i64 [ %.601.i, %B800.i ], [ %finished.2.1.i, %B280.i ]
  %.8.i56.i = load atomic i64, ptr %.7.i58.i seq_cst, align 8
  %.644.i = icmp sgt i64 %.8.i56.i, 0
  br i1 %.644.i, label %B280.i, label %B852.i

_ZN9functrace7kernels8backends3cpu7threads6source11take_sharesB3v10B58c8tJTIeFIjxB2IKSgI4CrvQCk0Z4yRYcWsBAQ4s_2fqErM2IZJFEEM0wQAEx23Literal_5bint_5d_280_29x.exit:
  %.454.i = shl nsw i64 %.13.i.i, 3
  br label %B46.endif.i22.i

B94.i.i:
  tail call void asm sideeffect "pause", ""()
  %lsr.iv.next.i = add nsw i64 %lsr.iv.i, -1
  %.97.i.i = icmp samesign ugt i64 %lsr.iv.i, 3
  br i1 %.97.i.i, label %B46.endif.i.i, label %B1182.endif.endif.i

B46.endif.i.i:
  %lsr.iv.i = phi i64 [ %lsr.iv.next.i, %B94.i.i ], [ 66, %B46.endif.i.i.preheader ]
  %.8.i.i.i = load atomic i64, ptr %.185.i seq_cst, align 8
  %.163.not.i.i = icmp slt i64 %.8.i.i.i, %.454.i
  br i1 %.163.not.i.i, label %B94.i.i, label %B1254.i

B1254.i:
  store atomic i64 0, ptr %.6.i.i release, align 8
  br label %_ZN9functrace7kernels8backends3cpu7threads6source9run_tasksB2v6B56c8tJTIeFIjxB2IKSgI4CrvQCk0Z4yRYcWsBAg6cJqBrMeIZJFEGM0QQAExxxxx.exit

B256.endif.i:
  %.162.i = getelementptr i8, ptr %.6.i.i, i64 8
  store atomic i64 %.2, ptr %.162.i release, align 8
  %.169.i = getelementptr i8, ptr %.6.i.i, i64 16
  store atomic i64 %.3, ptr %.169.i release, align 8
  %.174.i = getelementptr i8, ptr %.6.i.i, i64 24
  store atomic i64 %.4, ptr %.174.i release, align 8
  %.181.i = getelementptr i8, ptr %.6.i.i, i64 32
  store atomic i64 %.13.i.i, ptr %.181.i release, align 8
  %.185.i = getelementptr i8, ptr %.6.i.i, i64 128
  store atomic i64 0, ptr %.185.i release, align 8
  %.267115.not.i = icmp slt i64 %.13.i.i, 1
  br i1 %.267115.not.i, label %B974.i, label %B568.endif.preheader.i

B568.endif.preheader.i:
  %scevgep.i = getelementptr i8, ptr %.6.i.i, i64 456
  %sunkaddr60.i = getelementptr i8, ptr %.6.i.i, i64 280
  br label %B568.endif.i

B568.endif.i:
  %lsr.iv56.i = phi i64 [ %.13.i.i, %B568.endif.preheader.i ], [ %lsr.iv.next57.i, %B972.i ]
  %lsr.iv52.i = phi ptr [ %scevgep.i, %B568.endif.preheader.i ], [ %scevgep53.i, %B972.i ]
  %scevgep54.i = getelementptr i8, ptr %lsr.iv52.i, i64 -72
  %.315.i = atomicrmw xchg ptr %scevgep54.i, i64 8 seq_cst, align 8
  %scevgep55.i = getelementptr i8, ptr %lsr.iv52.i, i64 -8
  %.8.i.i = load atomic i64, ptr %scevgep55.i seq_cst, align 8
  %.344.not.i = icmp eq i64 %.8.i.i, 0
  br i1 %.344.not.i, label %B972.i, label %B764.i

B834.endif.endif.i:
  %.8.i9.i = load atomic i64, ptr %sunkaddr60.i seq_cst, align 8
  %.8.i19.i = load atomic i64, ptr %lsr.iv52.i seq_cst, align 8
  %.410.i = inttoptr i64 %.8.i9.i to ptr
  %.411.i = tail call i64 %.410.i(i64 %.8.i19.i, i64 0, i64 0)
  br label %B972.i

B94.i27.i:
  tail call void asm sideeffect "pause", ""()
  %lsr.iv.next51.i = add nsw i64 %lsr.iv50.i, -1
  %.97.i29.i = icmp samesign ugt i64 %lsr.iv50.i, 3
  br i1 %.97.i29.i, label %B46.endif.i22.i, label %B974.endif.endif.endif.i

B46.endif.i22.i:
  %lsr.iv50.i = phi i64 [ %lsr.iv.next51.i, %B94.i27.i ], [ 66, %_ZN9functrace7kernels8backends3cpu7threads6source11take_sharesB3v10B58c8tJTIeFIjxB2IKSgI4CrvQCk0Z4yRYcWsBAQ4s_2fqErM2IZJFEEM0wQAEx23Literal_5bint_5d_280_29x.exit ]
  %.8.i.i24.i = load atomic i64, ptr %.185.i seq_cst, align 8
  %.163.not.i25.i = icmp slt i64 %.8.i.i24.i, %.454.i
  br i1 %.163.not.i25.i, label %B94.i27.i, label %B1254.i

B974.endif.endif.endif.i:
  %.7.i4.i32.i = getelementptr i8, ptr %.6.i.i, i64 264
  %.8.i5.i33.i = load atomic i64, ptr %.7.i4.i32.i seq_cst, align 8
  %.218.i34.i = inttoptr i64 %.8.i5.i33.i to ptr
  %.219.i35.i = tail call i64 %.218.i34.i(i64 0, i64 0, i64 0)
  %sunkaddr64.i = getelementptr i8, ptr %.6.i.i, i64 288
  %sunkaddr66.i = getelementptr i8, ptr %.6.i.i, i64 304
  %sunkaddr68.i = getelementptr i8, ptr %.6.i.i, i64 312
  %sunkaddr70.i = getelementptr i8, ptr %.6.i.i, i64 296
  br label %B1084.endif.i

B1084.endif.i:
  %waited.2.0.i = phi i64 [ %.495.i, %B1182.endif.endif.i ], [ 0, %B974.endif.endif.endif.i ]
  %.495.i = add nuw nsw i64 %waited.2.0.i, 1
  %.521.i = and i64 %.495.i, 4095
  %.542.i = icmp eq i64 %.521.i, 0
  br i1 %.542.i, label %B1122.endif.i, label %B46.endif.i.i.preheader

B46.endif.i.i.preheader:
  br label %B46.endif.i.i

B1122.endif.i:
  %.8.i11.i = load atomic i64, ptr %.6.i12.i seq_cst, align 8
  %.6.i.i.i = inttoptr i64 %.8.i11.i to ptr
  %.8.i.i37.i = load atomic i64, ptr %.6.i.i.i seq_cst, align 8
  %.38.not.i.i = icmp eq i64 %.8.i.i37.i, 0
  br i1 %.38.not.i.i, label %B116.endif.endif.i.i, label %_ZN9functrace7kernels8backends3cpu7threads6source11interruptedB3v12B58c8tJTIeFIjxB2IKSgI4CrvQCk0Z4yRYcWsBAQ4s_2fqErM2IZJFEEM0wQAExx.exit.i

B116.endif.endif.i.i:
  %.8.i4.i.i = load atomic i64, ptr %sunkaddr64.i seq_cst, align 8
  %.98.i.i = inttoptr i64 %.8.i4.i.i to ptr
  %.99.i.i = tail call i64 %.98.i.i(i64 0, i64 0, i64 0)
  %.7.i12.i.i = getelementptr i8, ptr %.6.i.i.i, i64 8
  %.8.i13.i.i = load atomic i64, ptr %.7.i12.i.i seq_cst, align 8
  %.126.i.i = icmp eq i64 %.99.i.i, %.8.i13.i.i
  br i1 %.126.i.i, label %B256.endif.endif.endif.endif.i.i, label %_ZN9functrace7kernels8backends3cpu7threads6source11interruptedB3v12B58c8tJTIeFIjxB2IKSgI4CrvQCk0Z4yRYcWsBAQ4s_2fqErM2IZJFEEM0wQAExx.exit.i

B256.endif.endif.endif.endif.i.i:
  %.8.i7.i.i = load atomic i64, ptr %sunkaddr66.i seq_cst, align 8
  %.7.i15.i.i = getelementptr i8, ptr %.6.i.i.i, i64 16
  %.8.i16.i.i = load atomic i64, ptr %.7.i15.i.i seq_cst, align 8
  %.180.i.i = inttoptr i64 %.8.i7.i.i to ptr
  %.181.i.i = tail call i64 %.180.i.i(i64 %.8.i16.i.i, i64 0, i64 0)
  %.8.i19.i.i = load atomic i64, ptr %sunkaddr68.i seq_cst, align 8
  %.208.i.i = inttoptr i64 %.8.i19.i.i to ptr
  %.209.i.i = tail call i64 %.208.i.i(i64 0, i64 0, i64 0)
  %.8.i22.i.i = load atomic i64, ptr %sunkaddr70.i seq_cst, align 8
  %.210.i.i = and i64 %.209.i.i, 4294967295
  %.239.i.i = inttoptr i64 %.8.i22.i.i to ptr
  %.240.i.i = tail call i64 %.239.i.i(i64 0, i64 0, i64 0)
  store atomic i64 %.210.i.i, ptr %.6.i.i.i release, align 8
  br label %_ZN9functrace7kernels8backends3cpu7threads6source11interruptedB3v12B58c8tJTIeFIjxB2IKSgI4CrvQCk0Z4yRYcWsBAQ4s_2fqErM2IZJFEEM0wQAExx.exit.i

_ZN9functrace7kernels8backends3cpu7threads6source11interruptedB3v12B58c8tJTIeFIjxB2IKSgI4CrvQCk0Z4yRYcWsBAQ4s_2fqErM2IZJFEEM0wQAExx.exit.i:
  %.8.i10.i.i = load atomic i64, ptr %.6.i.i.i seq_cst, align 8
  br label %B46.endif.i.i.preheader

B1182.endif.endif.i:
  %.8.i5.i.i = load atomic i64, ptr %.7.i4.i32.i seq_cst, align 8
  %.218.i.i = inttoptr i64 %.8.i5.i.i to ptr
  %.219.i.i = tail call i64 %.218.i.i(i64 0, i64 0, i64 0)
  br label %B1084.endif.i

_ZN9functrace7kernels8backends3cpu7threads6source9run_tasksB2v6B56c8tJTIeFIjxB2IKSgI4CrvQCk0Z4yRYcWsBAg6cJqBrMeIZJFEGM0QQAExxxxx.exit:
  %storemerge.i = phi i64 [ 0, %B1254.i ], [ %.148.i, %B218.i ]
  ret i64 %storemerge.i
}

declare i64 @llvm.smin.i64(i64, i64)

define i64 @functrace_poll(i64 %.1, i64 %.2) nounwind {
entry:
  %.6.i.i.i = inttoptr i64 %.2 to ptr
  %.8.i.i.i = load atomic i64, ptr %.6.i.i.i seq_cst, align 8
  %.38.not.i.i = icmp eq i64 %.8.i.i.i, 0
  br i1 %.38.not.i.i, label %B116.endif.endif.i.i, label %_ZN9functrace7kernels8backends3cpu7threads6source4pollB3v13B56c8tJTIeFIjxB2IKSgI4CrvQCk0Z4yRYcWsBAg6cJqBrMeIZJFEGM0QQAExx.exit

B116.endif.endif.i.i:
  %.6.i3.i.i = inttoptr i64 %.1 to ptr
  %.7.i.i.i = getelementptr i8, ptr %.6.i3.i.i, i64 288
  %.8.i4.i.i = load atomic i64, ptr %.7.i.i.i seq_cst, align 8
  %.98.i.i = inttoptr i64 %.8.i4.i.i to ptr
  %.99.i.i = tail call i64 %.98.i.i(i64 0, i64 0, i64 0)
  %.7.i12.i.i = getelementptr i8, ptr %.6.i.i.i, i64 8
  %.8.i13.i.i = load atomic i64, ptr %.7.i12.i.i seq_cst, align 8
  %.126.i.i = icmp eq i64 %.99.i.i, %.8.i13.i.i
  br i1 %.126.i.i, label %B256.endif.endif.endif.endif.i.i, label %_ZN9functrace7kernels8backends3cpu7threads6source4pollB3v13B56c8tJTIeFIjxB2IKSgI4CrvQCk0Z4yRYcWsBAg6cJqBrMeIZJFEGM0QQAExx.exit

B256.endif.endif.endif.endif.i.i:
  %.7.i6.i.i = getelementptr i8, ptr %.6.i3.i.i, i64 304
  %.8.i7.i.i = load atomic i64, ptr %.7.i6.i.i seq_cst, align 8
  %.7.i15.i.i = getelementptr i8, ptr %.6.i.i.i, i64 16
  %.8.i16.i.i = load atomic i64, ptr %.7.i15.i.i seq_cst, align 8
  %.180.i.i = inttoptr i64 %.8.i7.i.i to ptr
  %.181.i.i = tail call i64 %.180.i.i(i64 %.8.i16.i.i, i64 0, i64 0)
  %.7.i18.i.i = getelementptr i8, ptr %.6.i3.i.i, i64 312
  %.8.i19.i.i = load atomic i64, ptr %.7.i18.i.i seq_cst, align 8
  %.208.i.i = inttoptr i64 %.8.i19.i.i to ptr
  %.209.i.i = tail call i64 %.208.i.i(i64 0, i64 0, i64 0)
  %.7.i21.i.i = getelementptr i8, ptr %.6.i3.i.i, i64 296
  %.8.i22.i.i = load atomic i64, ptr %.7.i21.i.i seq_cst, align 8
  %.210.i.i = and i64 %.209.i.i, 4294967295
  %.239.i.i = inttoptr i64 %.8.i22.i.i to ptr
  %.240.i.i = tail call i64 %.239.i.i(i64 0, i64 0, i64 0)
  store atomic i64 %.210.i.i, ptr %.6.i.i.i release, align 8
  br label %_ZN9functrace7kernels8backends3cpu7threads6source4pollB3v13B56c8tJTIeFIjxB2IKSgI4CrvQCk0Z4yRYcWsBAg6cJqBrMeIZJFEGM0QQAExx.exit

_ZN9functrace7kernels8backends3cpu7threads6source4pollB3v13B56c8tJTIeFIjxB2IKSgI4CrvQCk0Z4yRYcWsBAg6cJqBrMeIZJFEGM0QQAExx.exit:
  %.8.i10.i.i = load atomic i64, ptr %.6.i.i.i seq_cst, align 8
  ret i64 %.8.i10.i.i
}
